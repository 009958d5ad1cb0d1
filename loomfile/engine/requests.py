"""The revisions that people have asked for and that no stage has carried out yet, as an invocation sees them."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager

import trio

from loomfile.model.names import containers_of
from loomfile.state.project import Project
from loomfile.state.requests import Action, RevisionRequest, note_heard, read_requests, remove_request


class Requests:
    def __init__(self, project: Project, run: str, *, writable: bool) -> None:
        self._project, self._run, self._writable = project, run, writable
        self.pending: dict[str, RevisionRequest] = {}
        self.unseen: set[str] = set()  # those that came during this walk, and that no stage has looked at
        self._graphs: set[Callable[[], None]] = set()
        self._agents: dict[str, trio.CancelScope] = {}  # by stage
        self.reload()

    def reload(self) -> None:
        """Reads new requests. A message interrupts its agent, and each graph under way is told."""
        new = [one for one in read_requests(self._project) if one.run == self._run and one.id not in self.pending]
        for request in new:
            self.pending[request.id] = request
            self.unseen.add(request.id)
            if self._writable:
                note_heard(self._project, request)
            if scope := self._agents.get(request.stage):
                scope.cancel()
        for tell in self._graphs if new else ():
            tell()

    def take(self, stage: str, instance_id: str, *actions: Action) -> list[RevisionRequest]:
        """Returns an instance's requests with these actions, which stay pending until they are `done`."""
        mine = (
            one
            for one in self.pending.values()
            if one.instance_id == instance_id or (not one.instance_id and one.stage == stage)
        )
        found = [one for one in mine if one.action in actions]
        self.unseen.difference_update(one.id for one in found)
        return found

    def done(self, requests: Iterable[RevisionRequest]) -> None:
        for request in requests:
            self.pending.pop(request.id, None)
            self.unseen.discard(request.id)
            if self._writable:
                remove_request(self._project, request)

    def unseen_in(self, instances: Container[str], but: set[str]) -> list[str]:
        """Returns those of the instances in which a request waits unseen, and adds the requests to `but`."""
        found = []
        for request in (self.pending[one] for one in self.unseen - but):
            if around := [name for name in (request.stage, *containers_of(request.stage)) if name in instances]:
                but.add(request.id)
                found += around
        return found

    @contextmanager
    def telling(self, tell: Callable[[], None]) -> Iterator[None]:
        self._graphs.add(tell)
        try:
            yield
        finally:
            self._graphs.discard(tell)

    @contextmanager
    def interrupting(self, stage: str) -> Iterator[None]:
        """Cancels the block when a request for the stage comes."""
        with trio.CancelScope() as scope:
            self._agents[stage] = scope
            try:
                yield
            finally:
                if self._agents.get(stage) is scope:
                    del self._agents[stage]
