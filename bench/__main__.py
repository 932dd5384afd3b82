from bench import compare, scale, startup

compare.main()
startup.main()
scale.main(())
