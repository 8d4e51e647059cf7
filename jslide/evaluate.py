"""python -m jslide.evaluate MODEL_DIR FILE: a model's metrics on labelled rows, as one line of JSON."""

from jslide.cli.process import lazy_main, run_command

main = lazy_main("jslide.cli.evaluate")

if __name__ == "__main__":
    run_command(main)
