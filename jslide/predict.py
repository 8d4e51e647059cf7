"""python -m jslide.predict MODEL_DIR FILE: the best labels of each row, printed as the rows arrive."""

from jslide.cli.process import lazy_main, run_command

main = lazy_main("jslide.cli.predict")

if __name__ == "__main__":
    run_command(main)
