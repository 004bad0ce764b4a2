"""The services around a workflow: a model that follows a script, and a CRM."""

import json
from collections import defaultdict

from aiohttp import web

from daemon.sandbox.http import HttpServer


class ScriptedModel(HttpServer):
    """Speaks OpenAI's chat completions. A text in `replies` is an answer, and a dict is a tool's arguments."""

    def __init__(self):
        super().__init__()
        self.replies = []
        self.asked = []

    def routes(self):
        return [web.post("/chat/completions", self._complete)]

    async def _complete(self, request):
        self.asked.append(asked := await request.json())
        reply = self.replies.pop(0)
        message, reason = {"role": "assistant", "content": reply}, "stop"
        if isinstance(reply, dict):
            function = {"name": asked["tools"][0]["function"]["name"], "arguments": json.dumps(reply)}
            call = {"id": f"call_{len(self.asked)}", "type": "function", "function": function}
            message, reason = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
        return web.json_response(
            {
                "id": f"reply-{len(self.asked)}",
                "object": "chat.completion",
                "model": asked["model"],
                "choices": [{"index": 0, "message": message, "finish_reason": reason}],
                "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
            }
        )


class Crm(HttpServer):
    def __init__(self):
        super().__init__()
        self.taken = defaultdict(list)  # by path

    def routes(self):
        return [web.post("/{path}", self._take)]

    async def _take(self, request):
        self.taken[request.match_info["path"]].append(await request.json())
        return web.json_response({"ok": True})
