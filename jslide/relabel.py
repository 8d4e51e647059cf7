"""python -m jslide.relabel MODEL_DIR OUT_DIR: add, remove, rename or merge labels, with no training."""

from jslide.cli.process import lazy_main, run_command

main = lazy_main("jslide.cli.relabel")

if __name__ == "__main__":
    run_command(main)
