"""python -m jslide.export MODEL_DIR OUT.npy: the label vectors, for an outside index."""

from jslide.cli.process import lazy_main, run_command

main = lazy_main("jslide.cli.export")

if __name__ == "__main__":
    run_command(main)
