"""python -m jslide.serve MODEL_DIR: answers HTTP requests with a saved model."""

from jslide.cli.process import lazy_main, run_command

main = lazy_main("jslide.cli.serve")

if __name__ == "__main__":
    run_command(main)
