"""What goes wrong, and the supervisor that starts each process again."""

import asyncio
from collections import Counter

from tests.servers import free_port


class Faults:
    def __init__(self, rig, chance, servers, workers):
        self.done = Counter()
        ports = [free_port() for _ in range(servers)]
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        self._rig, self._chance = rig, chance
        commands = [("serve", "--no-worker", f"--port={port}") for port in ports] + [("worker",)] * workers
        self._processes = [rig.project.spawn(*command) for command in commands]

    async def supervise(self):
        while True:
            for at, process in enumerate(self._processes):
                if process.poll() is not None:
                    self._processes[at] = self._rig.project.spawn(*process.args[1:])
            await asyncio.sleep(0.1)

    async def strike(self, users):
        """Try one fault. It counts only if it had something to hit."""
        rig = self._rig
        faults = {
            "kill -9 a worker": (14, lambda: self._signal("worker", "kill")),
            "SIGTERM a worker": (12, lambda: self._signal("worker", "terminate")),
            "kill -9 a server": (4, lambda: self._signal("serve", "kill")),
            "kill -9 Temporal": (5, lambda: self._restart(rig.temporal)),
            "crash PostgreSQL": (5 if rig.postgres else 0, lambda: self._restart(rig.postgres)),
            "stop": (8, lambda: self._meddle(users, "stop")),
            "shutdown": (10, lambda: self._meddle(users, "shutdown")),
            "resume": (12, lambda: self._meddle(users, "resume")),
            "steer": (12, lambda: self._meddle(users, "messages")),
        }
        [name] = self._chance.choices(list(faults), [weight for weight, _ in faults.values()])
        if await faults[name][1]():
            self.done[name] += 1

    async def _signal(self, command, how):
        ready = [each for each in self._processes if each.args[1] == command and "ready" in each.log.read_text()]
        if ready:
            getattr(self._chance.choice(ready), how)()
        return bool(ready)

    async def _restart(self, server):
        await asyncio.to_thread(server.kill)
        await asyncio.sleep(self._chance.uniform(0, 2))
        await asyncio.to_thread(server.start)
        return True

    async def _meddle(self, users, action):
        live = [story for story in users.stories if not story.is_over]
        if not live:
            return False
        story, body = self._chance.choice(live), None
        story.asked_to_stop |= action == "stop"
        if action == "messages":
            body = {"message": f"Mind {story.id}-{len(story.steering)}."}
        response = await users.attempt("POST", f"/v1/turns/{story.id}/{action}", json=body)
        succeeded = response is not None and response.is_success
        if body:
            story.steering[body["message"]] = succeeded
        return succeeded
