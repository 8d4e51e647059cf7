"""python -m jslide.sweep: train a grid of settings side by side, and print a table of the results."""

from jslide.cli.process import lazy_main, run_command

main = lazy_main("jslide.cli.sweep.command")

if __name__ == "__main__":
    run_command(main)
