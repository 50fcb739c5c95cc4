"""A device that knows only what plans tell it. Its next token is a hash of what its caches hold."""

import zlib
from collections import Counter

import numpy as np

from moray_worker.contract.request import Reason, Samples
from moray_worker.scheduling.moves import HOST_BLOCK_BYTES, MoveKind, decode_moves
from moray_worker.scheduling.plan import LAST_SAMPLED, PREFILL_WORDS, SAMPLING_WORDS, Plan, max_plan_words
from moray_worker.scheduling.pools import PAGE_TOKENS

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
        self.outputs, self.host, self.moves, self.computed_tokens = {}, {}, Counter(), 0
        self.has_state = not limits.prefix_cache or limits.prefix_cache.slot_bytes > 0

    def run(self, words):
        plan = Plan(np.frombuffer(words.tobytes(), dtype=np.int32))
        assert plan.follows(self.steps)
        assert plan.spans.moves.start <= max_plan_words(self.limits)
        assert all(span.start % 4 == 0 for span in plan.spans)
        self.steps += 1
        given = type(plan.spans)(*(section.tolist() for section in plan.sections()))
        for move in decode_moves(given.moves):
            self._move(*move)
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
            if not self.has_state:
                self.states[slot] = [self.cells[self._cell(slot, each)] for each in range(position)]
            state = self.states[slot] = self.states[slot] if has_state else []
            self.computed_tokens += length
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
            paged = [self.cells[self._cell(slot, each)] for each in range(position)]
            if len(tokens) in given.recalled_rows:
                assert index < decode_rows and given.slots[index] == 0 and self.outputs[slot] == paged
            else:
                assert (given.slots[index], given.positions[index] + 1) == (slot, position)
            if index >= decode_rows:
                self.outputs[slot] = paged
            assert paged == self.states[slot]
            self.last_tokens[slot] = next_token(self.seeds[slot], paged)
            tokens.append(self.last_tokens[slot])
        return Samples(tokens)

    def _move(self, kind, source, target, pages):
        self.moves[kind] += 1
        sizes = self.limits.prefix_cache
        if kind is MoveKind.COPY_SLOT:
            self._write_slot(target, self._read_slot(source))
        elif kind is MoveKind.COPY_PAGE:
            self._write_page(target, self._read_page(source))
        elif kind is MoveKind.TO_HOST:
            start = target * HOST_BLOCK_BYTES
            end = start + sizes.slot_bytes + len(pages) * sizes.page_bytes
            assert end <= sizes.host_bytes
            self.host = {at: kept for at, kept in self.host.items() if at >= end or kept[0] <= start}
            self.host[start] = end, self._read_slot(source), [self._read_page(page) for page in pages]
        else:
            _, slot, contents = self.host[source * HOST_BLOCK_BYTES]
            self._write_slot(target, slot)
            for page, content in zip(pages, contents[: len(pages)], strict=True):
                self._write_page(page, content)

    def _read_slot(self, slot):
        return list(self.states.get(slot, ())), self.outputs.get(slot)

    def _write_slot(self, slot, content):
        self.states[slot], self.outputs[slot] = list(content[0]), content[1]

    def _read_page(self, page):
        return [self.cells.get((page, offset)) for offset in range(PAGE_TOKENS)]

    def _write_page(self, page, content):
        self.cells.update(((page, offset), token) for offset, token in enumerate(content))

    def _cell(self, slot, position):
        assert position < self.limits.max_model_len
        return self.page_table[slot, position // PAGE_TOKENS], position % PAGE_TOKENS
