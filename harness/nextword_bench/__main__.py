from nextword_bench.cli.main import run_program

run_program()
