import asyncio

from bench import compare, effects, lists, scale, startup

compare.main()
startup.main()
scale.main(())
effects.main(())
asyncio.run(lists.main())
