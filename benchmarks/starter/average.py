"""Average the weights of two checkpoints: python -m benchmarks.starter.average EARLIER LATER OUT

LATER must have been trained from EARLIER. Their mean is often better on unseen data than either (Wortsman et al. 2022).
"""

import argparse

from safetensors import safe_open
from safetensors.torch import load_file, save_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("earlier", "later", "output"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    earlier, later = load_file(arguments.earlier), load_file(arguments.later)
    means = {name: ((tensor.float() + later[name].float()) / 2).to(tensor.dtype) for name, tensor in earlier.items()}
    save_file(means, arguments.output, safe_open(arguments.later, "pt").metadata())


if __name__ == "__main__":
    main()
