"""The fixed text. It is plain and repeats itself, so that any trained model predicts it well."""

import random

import tokenizers

from moray_worker.contract.errors import StartupError, as_startup_error
from moray_worker.describe.metadata import Checkpoint

TEXT = (
    "The sea covers most of the surface of the Earth. Its water is salty, because rivers carry small amounts "
    "of salt from the land to the sea. When the sun warms the sea, some of the water rises into the air and "
    "forms clouds, but the salt stays behind. The wind moves the clouds over the land, where the water falls "
    "as rain or snow. The rain runs into streams, the streams run into rivers, and the rivers run back into "
    "the sea. This is called the water cycle.\n\n"
    "Many kinds of animals live in the sea. Some are so small that they can only be seen with a microscope, "
    "and others, such as the blue whale, are the largest animals that have ever lived. Fish breathe with "
    "gills, which take oxygen from the water. Whales and dolphins are not fish. They are mammals, and they "
    "must come to the surface to breathe air.\n\n"
    "The moray eel is a long, thin fish that lives in warm, shallow water. During the day, it hides in holes "
    "in the rocks. At night, it comes out to hunt for food. The moray eel cannot see very well, but it has a "
    "very good sense of smell. It eats small fish, crabs and octopuses. It looks dangerous, because it opens "
    "and closes its mouth all the time, but that is only how it moves water over its gills."
)
MOST_TOKENS = 300
_FEWEST_TOKENS = 64


def token_ids(checkpoint: Checkpoint) -> tuple[list[int], bool]:
    """The text's tokens and True, or, for a model without a tokenizer, fixed random ones and False."""
    count = min(MOST_TOKENS, checkpoint.max_positions)
    if count < _FEWEST_TOKENS:
        raise StartupError(f"the check needs {_FEWEST_TOKENS} positions, and the model has {count}")
    definition = checkpoint.tokenizer_definition()
    if definition is None:
        return random.Random(0).choices(range(checkpoint.vocab_size), k=count), False
    # The library raises nothing narrower.
    with as_startup_error(Exception, saying=f"cannot read the tokenizer of {checkpoint.location}"):
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    ids: list[int] = tokenizer.encode(TEXT).ids[:count]
    if len(ids) < _FEWEST_TOKENS or max(ids) >= checkpoint.vocab_size:
        raise StartupError(f"the tokenizer of {checkpoint.location} does not belong to the model")
    return ids, True
