"""Run the server until a signal, and then end within a bounded time."""

import os
import socket
import threading
from types import FrameType

import uvicorn
from fastapi import FastAPI

GRACE_SECONDS = 30


class Server(uvicorn.Server):
    """After SIGTERM or Ctrl-C, open answers get GRACE_SECONDS to finish. A second signal ends it at once."""

    def __init__(self, app: FastAPI) -> None:
        super().__init__(uvicorn.Config(app))
        self._service = app.state.service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            os._exit(128 + sig)
        super().handle_exit(sig, frame)
        # uvicorn's own limit would print a traceback for each open request, and then wait for the model.
        deadline = threading.Timer(GRACE_SECONDS, os._exit, [128 + sig])
        deadline.daemon = True
        deadline.start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.hurry_uploads()
        await super().shutdown(sockets)
