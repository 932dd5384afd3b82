from bench import compare, scale

compare.main()
scale.main(())
