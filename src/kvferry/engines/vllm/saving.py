"""When a request's KV goes to the store, and which of it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kvferry.cache.prefix import Stretch
from kvferry.engines.vllm.modules import call_before
from kvferry.engines.vllm.pool import blocks_between, first_held_token, ids_up_to
from kvferry.engines.vllm.save_queue import SaveQueue
from kvferry.engines.vllm.tracking import Tracked
from kvferry.kv.resuming import Group, hit_step
from kvferry.kv.snapshots import resume_spans, snapshot_ranges

# Each save names its whole prefix, so between a text's ends they come ever further apart.
_MIN_TOKENS_BETWEEN_SAVES = 2048

Tables = Sequence[Sequence[Any]]  # a request's blocks, by group
Range = tuple[int, int, int]  # a group, and tokens from and to


class Saving:
    def __init__(
        self, vllm_config: Any, manager: Any, groups: Sequence[Group], queue: SaveQueue
    ) -> None:
        self._manager, self._queue = manager, queue
        # vLLM refuses a reset while any block is held, and tells a connector only afterwards.
        call_before(manager, "reset_prefix_cache", queue.blocks.release_all)
        # At a request's end, vLLM frees the oldest block of its last whole row's window. Nothing
        # can reuse that block before `finish`.
        call_before(manager, "remove_skipped_blocks", self._note_last_tables)
        self._last_tables: dict[str, Tables] = {}
        self._detached: dict[Tracked, list[tuple[int, int, Any]]] = {}  # group, token and block
        self._groups = groups
        self._step = hit_step(self._groups)
        self._full = self._numbers("full")
        self._windows, self._states = self._numbers("window", "chunk"), self._numbers("state")
        # A draft model with several stages writes the last few tokens again.
        self._unsettled = max(0, vllm_config.num_prefill_lookahead_tokens - 1)
        self._speculates = vllm_config.num_speculative_tokens > 0

    def note_states(self, output: Any, requests: Mapping[str, Tracked]) -> None:
        """Takes the states that vLLM keeps for its own cache in the step that it is scheduling."""
        # In newer releases, a state from inside a step has a block that is in no table.
        apart = getattr(output, "mamba_prefill_checkpoints", None) or {}
        apart_ids = {block_id for group in apart.values() for _, block_id in group.values()}
        self._detached = {}
        for name, offered in output.kv_connector_block_state.boundary_state_offloads.items():
            for group, block_id, at in offered if name in output.num_scheduled_tokens else ():
                if group in self._states and at % self._step == 0:
                    tracked, block = requests[name], self._manager.block_pool.blocks[block_id]
                    tracked.states[group, at], tracked.due = block, 0
                    if block_id in apart_ids:
                        self._detached.setdefault(tracked, []).append((group, at, block))

    def advance(self, tracked: Tracked, computed: int) -> None:
        """The step that is being scheduled ends at `computed`."""
        request, tables = tracked.request, self._tables(tracked)
        in_prompt = request.num_computed_tokens < request.num_prompt_tokens
        is_end = in_prompt and computed >= request.num_prompt_tokens
        # After a step with draft tokens, a block holds the state of an unknown number of them.
        has_drafts = self._speculates and computed > request.num_prompt_tokens
        if computed % self._step == 0 and not has_drafts:
            for group in self._states:
                tracked.states[group, computed] = self._block(tables, group, computed - 1)
        stop, considered = self._savable(tracked, computed), tracked.considered
        snapshots = list(self._take_states(tracked, tables, stop))
        if in_prompt or snapshots:  # a state is of use only with the windows that end there
            snapshots += self._take_windows(tracked, tables, stop, is_end or bool(snapshots))
        # The engine that computed a hand-off is saving it at this very moment.
        if in_prompt and tracked.handed_off:
            tracked.tried = stop
        elif snapshots or (stop > tracked.saved and (is_end or stop >= _next_save(tracked.tried))):
            self._save(tracked, tables, stop, snapshots, considered)
        else:
            tracked.tried = max(tracked.tried, tracked.saved)
        tracked.due = self._due(tracked, computed)

    def finish(self, tracked: Tracked) -> None:
        tables = self._last_tables.pop(tracked.request.request_id, None) or self._tables(tracked)
        stop = self._savable(tracked, tracked.count_accepted_tokens())
        considered = tracked.considered
        snapshots = list(self._take_states(tracked, tables, stop))
        if stop > tracked.saved or snapshots:
            snapshots += self._take_windows(tracked, tables, stop)
            self._save(tracked, tables, stop, snapshots, considered)

    def _numbers(self, *kinds: str) -> list[int]:
        return [
            at for at, group in enumerate(self._groups) if group.is_stored and group.kind in kinds
        ]

    def _tables(self, tracked: Tracked) -> Tables:
        tables = [*self._manager.get_blocks(tracked.request.request_id).blocks]
        for group, at, block in self._detached.pop(tracked, ()):  # they last only for this step
            tables[group] = [*tables[group]]
            tables[group][(at - 1) // self._groups[group].block_tokens] = block
        return tables

    def _block(self, tables: Tables, group: int, token: int) -> Any:
        return tables[group][token // self._groups[group].block_tokens]

    def _savable(self, tracked: Tracked, computed: int) -> int:
        chain = tracked.chain()
        stop = max(0, min(computed - self._unsettled, chain.tokens if chain else 0))
        stop = min(stop, tracked.limits.max_save_tokens)
        return stop - stop % self._step

    def _due(self, tracked: Tracked, computed: int) -> int:
        if computed < tracked.request.num_prompt_tokens or tracked.states:
            return 0
        if self._states:
            return computed - computed % self._step + self._step
        return max(_next_save(tracked.tried), computed + self._step)

    def _note_last_tables(self, request_id: str, *_: Any, **__: Any) -> None:
        self._last_tables = {request_id: [*map(list, self._manager.get_blocks(request_id).blocks)]}

    def _take_states(self, tracked: Tracked, tables: Tables, stop: int) -> Iterator[Range]:
        for (group, at), block in list(tracked.states.items()):
            is_held = self._block(tables, group, at - 1) is block
            if at <= stop or not is_held:
                del tracked.states[group, at]
            if at <= stop and is_held:
                yield group, self._groups[group].needed_from(at), at

    def _take_windows(
        self, tracked: Tracked, tables: Tables, stop: int, is_end: bool = True
    ) -> list[Range]:
        ranges, after = [], tracked.considered
        for number in self._windows:
            group = self._groups[number]
            spans = resume_spans(
                group, self._step, after, stop, branch=tracked.branch, is_end=is_end
            )
            for first, last in snapshot_ranges(group, spans):
                first = first_held_token(tables[number], group.block_tokens, first, last)
                if first < last and first <= group.needed_from(last):
                    ranges.append((number, first, last))
        tracked.considered = stop
        return ranges

    def _save(
        self, tracked: Tracked, tables: Tables, stop: int, snapshots: list[Range], considered: int
    ) -> None:
        """`considered` is the value of `tracked.considered` before `snapshots` were chosen."""
        chain, tracked.tried = tracked.chain_to_share(), stop
        ranges = [(group, 0, stop) for group in self._full] + snapshots
        if not (chain and stop and ranges):
            return
        stretches, blocks = [], []
        for number, start, end in ranges:
            group = self._groups[number]
            ids = ids_up_to(tables[number], group.block_tokens, end)
            keys = chain.keys_at(group.row_ends(start, end))
            stretches.append(Stretch(number, start, end, ids, keys))
            blocks += blocks_between(tables[number], group.block_tokens, start, end)
        distinct_blocks = list({block.block_id: block for block in blocks}.values())
        self._queue.add_save(tracked, stretches, distinct_blocks, stop, considered)


def _next_save(tokens: int) -> int:
    return tokens + max(_MIN_TOKENS_BETWEEN_SAVES, tokens // 4)
