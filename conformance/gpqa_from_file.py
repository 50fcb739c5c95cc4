"""Runs gpt_oss.evals on a local copy of GPQA, for which it has no option. For that client's own Python.

python gpqa_from_file.py FILE ARGUMENT...
"""

import sys
from unittest.mock import patch

import pandas
from gpt_oss.evals.__main__ import main

if __name__ == "__main__":
    questions = pandas.read_csv(sys.argv.pop(1))
    with patch("pandas.read_csv", return_value=questions):  # Its one download.
        main()
