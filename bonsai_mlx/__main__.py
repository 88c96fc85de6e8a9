from bonsai_mlx.cli.main import main

main()
