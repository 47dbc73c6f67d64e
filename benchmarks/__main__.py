import argparse
import logging
import os
import warnings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")


def main():
    from benchmarks import copying, costly, listening, overheads, peers, reports, soak, untuned, witness

    sections = {
        "peers": peers.run,
        "costly": costly.run,
        "sizes": costly.other_sizes,
        "overheads": overheads.run,
        "copying": copying.run,
        "witness": witness.run,
        "listening": listening.run,
        "reports": reports.run,
        "untuned": untuned.run,
        "soak": soak.run,
    }
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("sections", nargs="*", default=list(sections)[:-2], help=", ".join(sections))
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for name in options.sections:
        sections[name](options.rounds)


if __name__ == "__main__":
    main()
