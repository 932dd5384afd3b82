import asyncio

from bench import compare, effects, lists, rules, scale, startup

compare.main()
startup.main()
scale.main(())
effects.main(())
rules.main(())
asyncio.run(lists.main())
