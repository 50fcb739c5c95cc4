"""A device that knows only what plans tell it. Its next token is a hash of what its caches hold."""

import zlib

import numpy as np

from moray_worker.scheduling.plan import LAST_SAMPLED, PREFILL_WORDS, SAMPLING_WORDS, Plan, max_plan_words
from moray_worker.scheduling.pools import PAGE_TOKENS
from moray_worker.scheduling.request import Reason, Samples

VOCAB = 50


def next_token(seed, tokens):
    return zlib.crc32(bytes([seed, *tokens])) % VOCAB


def expected_output(request, max_model_len):
    tokens = [*request.prompt, *request.generated]
    known = len(tokens)
    while len(tokens) < min(len(request.prompt) + request.max_tokens, max_model_len):
        tokens.append(next_token(request.sampling.seed, tokens))
        if tokens[-1] in request.stop_token_ids:
            return tokens[known:], Reason.STOP
    return tokens[known:], Reason.LENGTH


class Device:
    def __init__(self, limits):
        self.limits = limits
        self.steps = 0
        self.page_table, self.cells, self.states, self.last_tokens, self.seeds = {}, {}, {}, {}, {}

    def run(self, words):
        plan = Plan(np.frombuffer(words.tobytes(), dtype=np.int32))
        assert plan.follows(self.steps)
        assert len(words) <= max_plan_words(self.limits)
        assert all(span.start % 4 == 0 for span in plan.spans)
        self.steps += 1
        given = type(plan.spans)(*(section.tolist() for section in plan.sections()))
        self.page_table.update(
            zip(zip(given.page_slots, given.page_columns, strict=True), given.pages, strict=True)
        )
        self.seeds.update(zip(given.admitted_slots, given.admitted_sampling[::SAMPLING_WORDS], strict=True))

        prefill = np.reshape(given.prefill_rows, (-1, PREFILL_WORDS)).tolist()
        decode_rows = prefill[0][1] if prefill else len(given.slots)
        decode = [(given.slots[row], row, 1, given.positions[row], True) for row in range(decode_rows)]
        rows = [row for row in decode if row[0]] + prefill
        assert all(row[3] == 0 for row in decode if not row[0])
        assert not any(length == 1 and has_state for _, _, length, _, has_state in prefill)
        assert len({row[0] for row in rows}) == len(rows) <= self.limits.step_rows
        assert sum(row[2] for row in rows) <= self.limits.step_tokens
        if plan.graphed:
            assert not prefill and decode_rows in self.limits.graph_rows
            assert given.sample_indices == list(range(len(given.sample_indices)))

        for slot, first, length, position, has_state in rows:
            state = self.states[slot] = self.states[slot] if has_state else []
            assert len(state) == position
            for index in range(first, first + length):
                assert (given.slots[index], given.positions[index]) == (slot, len(state))
                token = given.token_ids[index]
                token = self.last_tokens[slot] if token == LAST_SAMPLED else token
                self.cells[self._cell(slot, len(state))] = token
                state.append(token)

        tokens = []
        for index, slot, position in zip(
            given.sample_indices, given.sample_slots, given.sample_positions, strict=True
        ):
            assert (given.slots[index], given.positions[index] + 1) == (slot, position)
            paged = [self.cells[self._cell(slot, each)] for each in range(position)]
            assert paged == self.states[slot]
            self.last_tokens[slot] = next_token(self.seeds[slot], paged)
            tokens.append(self.last_tokens[slot])
        return Samples(tokens)

    def _cell(self, slot, position):
        assert position < self.limits.max_model_len
        return self.page_table[slot, position // PAGE_TOKENS], position % PAGE_TOKENS
