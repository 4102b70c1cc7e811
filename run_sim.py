"""`python run_sim.py FLAGS` is `flwr-iot run FLAGS`."""

from flwr_iot.cli import run_command

if __name__ == "__main__":
    run_command()
