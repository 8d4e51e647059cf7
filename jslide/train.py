"""python -m jslide.train: from data files to a saved model and one JSON line of metrics."""

from jslide.cli.process import lazy_main, run_command

main = lazy_main("jslide.cli.train")

if __name__ == "__main__":
    run_command(main)
