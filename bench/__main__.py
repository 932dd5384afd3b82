import asyncio

from bench import compare, lists, scale, startup

compare.main()
startup.main()
scale.main(())
asyncio.run(lists.main())
