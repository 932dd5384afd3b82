import asyncio

from bench import compare, effects, lists, many_tools, rules, scale, startup, tool_ranking

compare.main()
startup.main()
scale.main(())
effects.main(())
rules.main(())
many_tools.main()
tool_ranking.main(tool_ranking.fetch())
asyncio.run(lists.main())
