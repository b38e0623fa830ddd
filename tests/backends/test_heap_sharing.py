"""The immortal definitions of a template that has many guests."""

import sys

import gymnasium

from agentenv import make_vec
from support.helpers import run_script


def test_only_definitions_and_constants_become_immortal():
    source = """
        import gc, json, sys, weakref
        from agentenv_guest.system.heap_sharing import make_definitions_immortal

        class Resource:
            pass

        json.state = {"resources": [Resource()]}
        reference = weakref.ref(json.state["resources"][0])
        make_definitions_immortal()
        definitions = json, vars(json), json.JSONEncoder, json.dumps, json.dumps.__code__
        assert all(map(sys._is_immortal, (*definitions, json.dumps.__doc__)))
        assert any(value is Resource for value in gc.get_objects())
        del json.state
        assert reference() is None
    """
    run_script(source)


def test_template_shares_its_heap_only_for_many_guests():
    class ProbeEnv(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def is_heap_shared(self):
            return sys._is_immortal(gymnasium.make)

    for env_count, expected in [(1, False), (16, True)]:
        with make_vec(ProbeEnv, env_count) as envs:
            assert set(envs.call("is_heap_shared")) == {expected}
