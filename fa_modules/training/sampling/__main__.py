from fa_modules.training.sampling.cli import main

main()
