import asyncio

from bench import compare, effects, lists, many_tools, rules, scale, startup

compare.main()
startup.main()
scale.main(())
effects.main(())
rules.main(())
many_tools.main()
asyncio.run(lists.main())
