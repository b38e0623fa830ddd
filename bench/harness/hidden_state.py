"""Generates envs that keep state outside their own attributes, and reveal it only at a reset.

Each location is the source of a function `draw(env, seed)`, which returns the next level.
"""

import pkgutil
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

_SEEDED = "np.random.default_rng(5)"
# A serialized state must capture these, so they stay exact after the journal has overflowed.
CAPTURED_LOCATIONS = {
    "module_generator": f"""
        RNG = {_SEEDED}
        def draw(env, seed): return RNG.integers(10**6)""",
    "unseeded_module_generator": """
        RNG, OFFSET = np.random.default_rng(), random.randrange(10**9)
        def draw(env, seed): return RNG.integers(10**6) + OFFSET""",
    "module_counter": """
        COUNT = 0
        def draw(env, seed):
            global COUNT
            return (COUNT := COUNT + 1)""",
    "itertools_count": """
        COUNTER = itertools.count(5, 3)
        def draw(env, seed): return next(COUNTER)""",
    "class_attribute": """
        class Curriculum:
            level = 0
            @classmethod
            def advance(cls):
                cls.level += 1
                return cls.level
        def draw(env, seed): return Curriculum.advance()""",
    "closure": """
        def create_counter(count=0):
            def increment():
                nonlocal count
                count += 1
            return increment, lambda: count
        increment, get_count = create_counter()
        def draw(env, seed): return increment() or get_count()""",
    "decorator_closure": """
        def count_calls(function):
            calls = []
            @functools.wraps(function)
            def wrapper(*arguments): return calls.append(1) or function(len(calls))
            return wrapper
        @count_calls
        def draw(call_count): return call_count""",
    "default_argument": """
        def draw(env, seed, history=[]): return history.append(0) or len(history)""",
    "function_attribute": """
        def draw(env, seed):
            draw.count = getattr(draw, "count", 0) + 1
            return draw.count""",
    "dataclass_default_factory": """
        IDS = itertools.count()
        @dataclasses.dataclass
        class Level:
            id: int = dataclasses.field(default_factory=lambda: next(IDS))
        def draw(env, seed): return Level().id""",
    "imported_module": """
        def draw(env, seed):
            import hidden_state_storage
            hidden_state_storage.count += 1
            return hidden_state_storage.count""",
    "global_aliased_by_attribute": f"""
        RNG = {_SEEDED}
        def draw(env, seed):
            return RNG.integers(10**6) + vars(env).setdefault("rng", RNG).integers(10**6)""",
    "global_set_by_attribute": """
        COUNT = 0
        def draw(env, seed):
            def increment():
                global COUNT
                COUNT += 1
            vars(env).setdefault("increment", increment)()
            return COUNT""",
    "method_of_global_generator": """
        from random import randrange
        def draw(env, seed):
            if seed is not None: random.seed(seed)
            return randrange(10**6) + random.randrange(10**6)""",
    "array_view": """
        def draw(env, seed):
            grid = vars(env).setdefault("grid", np.zeros((4, 4), int))
            vars(env).setdefault("column", grid[::-1, 1])[0] += 1
            return grid[3, 1]""",
    "environment_variable": """
        def draw(env, seed):
            os.environ["HIDDEN_LEVEL"] = os.environ.get("HIDDEN_LEVEL", "") + "x"
            return len(os.environ["HIDDEN_LEVEL"])""",
    "attribute_missed_by_hooks": """
        import ctypes
        def draw(env, seed):
            env.count = ctypes.c_int(getattr(env, "count", 0) + 1).value
            return env.count + env.np_random.integers(10**6)
        LevelEnv.get_state = lambda env: env.level
        LevelEnv.set_state = lambda env, level: setattr(env, "level", level)""",
    "generator_advanced_by_get_state": """
        import ctypes
        def draw(env, seed): return ctypes.c_int(env.np_random.integers(10**6)).value
        LevelEnv.get_state = lambda env: env.level + env.np_random.random()
        LevelEnv.set_state = lambda env, state: None""",
}
# Only a copy of the guest, or a replay from the start, can restore these.
OPAQUE_LOCATIONS = {
    "cached_function": f"""
        @functools.cache
        def get_generator(): return {_SEEDED}
        def draw(env, seed): return get_generator().integers(10**6)""",
    "generator_expression": """
        LEVELS = (level for level in range(10**9))
        def draw(env, seed): return next(LEVELS)""",
    "set_order": """
        def draw(env, seed):
            levels = vars(env).setdefault("levels", set(range(0, 7000, 7)))
            levels.difference_update(range(0, 7000, 14), range(2100))
            levels.discard(level := next(iter(levels), 0))
            return level""",
    "attribute_omitted_by_getstate": """
        class Counter:
            count = 0
            def __getstate__(self): return {}
        def draw(env, seed):
            vars(env).setdefault("counter", Counter()).count += 1
            return env.counter.count""",
    "library_attribute": """
        def draw(env, seed):
            os.hidden_level = getattr(os, "hidden_level", 0) + 1
            return os.hidden_level""",
    "dynamic_global": """
        def draw(env, seed):
            globals()["level_" + "count"] = globals().get("level_" + "count", 0) + 1
            return globals()["level_" + "count"]""",
    "thread_local": """
        LOCAL = threading.local()
        def draw(env, seed):
            LOCAL.count = getattr(LOCAL, "count", 0) + 1
            return LOCAL.count""",
    "context_variable": """
        COUNT = contextvars.ContextVar("count", default=0)
        def draw(env, seed): return COUNT.set(COUNT.get() + 1) and COUNT.get()""",
    "thread_stack": """
        REQUESTS = []
        def serve_requests():
            for count in itertools.count():
                while not REQUESTS: time.sleep(0.002)
                REQUESTS.pop().append(count)
        def draw(env, seed):
            if not hasattr(env, "level"):
                threading.Thread(target=serve_requests, daemon=True).start()
            REQUESTS.append(reply := [])
            while not reply: time.sleep(0.001)
            return reply[0]""",
    "file": """
        def draw(env, seed):
            path = os.path.join(tempfile.gettempdir(), f"level-{vars(env).setdefault('id', seed)}")
            with open(path, "a") as file: return file.write("x") and file.tell()""",
    "c_library": """
        import ctypes
        def draw(env, seed):
            if seed is not None: ctypes.CDLL(None).srand(seed + 2)
            return ctypes.CDLL(None).rand()""",
    "fork_handler": """
        import ctypes
        RNG = random.Random(5)
        def draw(env, seed):
            if seed is not None: os.register_at_fork(before=RNG.random, after_in_child=RNG.seed)
            return ctypes.c_int(RNG.randrange(10**6)).value""",
}
# numba requires an older numpy, so not every venv has it.
NUMBA_LOCATION = {
    "numba": """
        import numba
        @numba.njit("int64(int64)")
        def draw_compiled(seed):
            if seed >= 0: np.random.seed(seed)
            return np.random.randint(10**6)
        def draw(env, seed): return draw_compiled(-1 if seed is None else seed)""",
}
LOCATIONS = CAPTURED_LOCATIONS | OPAQUE_LOCATIONS
_ENV_SOURCE = """\
import contextvars, dataclasses, functools, io, itertools, os, random, tempfile, threading, time
import gymnasium, numpy as np, tqdm

class LevelEnv(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(2**40), gymnasium.spaces.Discrete(8)

    def __init__(self, has_thread=False, step_seconds=0.0):
        self.has_thread, self.step_seconds = has_thread, step_seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.has_thread:
            list(tqdm.tqdm(range(1), file=io.StringIO()))  # This starts its monitor thread.
        self.level = int(draw(self, seed))
        return self.level, {}

    def step(self, action):
        time.sleep(self.step_seconds)
        return self.level, 0.0, bool(action == 0), False, {}
"""


def create_factory(env_name: str, **config: Any) -> Callable[[], Any]:
    """Return a factory that imports the env's module only in the process that calls it."""
    return lambda: pkgutil.resolve_name(env_name)(**config)


def write_env_modules(directory: Path) -> dict[str, str]:
    """Write a module for each location, and return the `module:callable` name of each env."""
    (directory / "hidden_state_storage.py").write_text("count = 0\n")
    for location, source in (locations := LOCATIONS | NUMBA_LOCATION).items():
        path = directory / f"hidden_{location}.py"
        path.write_text(_ENV_SOURCE + textwrap.dedent(source) + "\n")
    return {location: f"hidden_{location}:LevelEnv" for location in locations}
