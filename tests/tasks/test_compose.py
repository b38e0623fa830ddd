"""Shell-v0 with Harbor tasks that have Compose services."""

import json
import multiprocessing
import os
import subprocess
import sys

import psutil
import pytest

import agentenv
from agentenv.images import store
from agentenv_guest.tasks.compose.spec import MAX_SERVICES
from support.compose import BUSYBOX_IMAGE, write_compose_task
from support.helpers import (
    START_TIMEOUT,
    build_unprivileged_prefix,
    kill_process,
    run_script,
    wait_until,
)
from support.tasks import (
    add_image_on_base,
    format_reward_script,
    require_programs,
    run_command,
    run_host_server,
    write_task,
)

TWO_SERVERS = """
    services:
      main:
        environment: [GREETING=hello $NAME]
        working_dir: /work
        volumes: [shared:/shared, report:/report:ro]
        depends_on: {left: {condition: service_healthy}}
      right:
        <<: *web
        environment: {PAGE: right}
        volumes: [shared:/seed]
      fetch:
        image: BUSYBOX
        entrypoint: [sh, -c]
        command: ["wget -qO- right >>/out/page; hostname >>/out/page"]
        volumes: [{type: volume, source: report, target: /out}]
        depends_on: {right: {condition: service_healthy}}
      left:
        <<: *web
        environment: {PAGE: "${SECRET}"}
        expose: [80]
        volumes: [shared:/www/shared:ro]
        depends_on: {fetch: {condition: service_completed_successfully}}
    volumes: {shared: , report: }
"""
ONE_SERVER = "services: {web: {<<: *web, environment: [PAGE=page]}}"


def make_shell(task, backend="sandbox", config=(), **options):
    config = {"task": task, "task_variables": {"NAME": "world", "SECRET": "s3"}, **dict(config)}
    return agentenv.make(
        "Shell-v0", backend=backend, config=config, start_timeout=START_TIMEOUT, **options
    )


def get_reset_error(env, **options):
    with pytest.raises(agentenv.EnvError) as error:
        env.reset(**options)
    return str(error.value)


def test_services_start_in_order_and_share_only_network_and_volumes(tmp_path, backend):
    test = format_reward_script("wget -qO- left/shared/answer | grep 42")
    with make_shell(write_compose_task(tmp_path, TWO_SERVERS, test), backend) as env:
        env.reset()
        assert run_command(env, "echo $GREETING $SECRET $PAGE; pwd") == "hello world\n/work\n"
        assert run_command(env, "wget -qO- left; wget -qO- right") == "s3\nright\n"
        assert run_command(env, "cat /report/page") == "right\nfetch\n"
        assert run_command(env, "cat /shared/nested/file") == "from the image\n"
        assert "Read-only" in env.step("touch /report/new")[0]["output"]
        assert "refused" in env.step("wget -qO- localhost")[0]["output"]
        assert "httpd" not in run_command(env, "ps; ls /; [ ! -e /www ]")
        assert "response:200" in env.call("read_service_log", "left")
        run_command(env, "echo 42 >/shared/answer")
        assert env.step("submit")[1:3] == (1.0, True)
        env.reset()
        assert env.step("submit")[1:3] == (0.0, True)


def test_service_reaches_main_by_name_and_main_runs_its_command(tmp_path, backend):
    compose = """
        services:
          main: {<<: *web, environment: [PAGE=from main]}
          client:
            image: BUSYBOX
            command: sh -c 'wget -qO /tmp/index.html main && exec httpd -f -h /tmp'
            healthcheck: {test: [CMD, wget, -qO-, client], interval: 5s}
            depends_on: {main: {condition: service_healthy}}
    """
    with make_shell(write_compose_task(tmp_path, compose), backend) as env:
        env.reset()
        assert run_command(env, "wget -qO- client") == "from main\n"


def test_service_that_does_not_start_is_failure_of_task(tmp_path, backend):
    cases = {
        "command: sh -c 'echo no config >&2; exit 3', healthcheck: {test: 'false'}": (
            "exited with status 3. Its log ends with:\n  | no config"
        ),
        "command: [missing]": "cannot run 'missing'",
        "command: []": "has no command",
        "command: sleep 99, healthcheck: {test: echo not yet; false, interval: 10ms}": (
            "is unhealthy: its health check exited with status 1 (not yet)"
        ),
        "command: sleep 99, healthcheck: {test: sleep 99, interval: 1ms, timeout: 20ms}": (
            "is unhealthy: its health check timed out"
        ),
        "command: sleep 99": "has no health check, which `main` needs",
    }
    main = "main: {depends_on: {db: {condition: service_healthy}}}"
    for index, keys in enumerate(cases):
        compose = f"services: {{{main}, db: {{image: BUSYBOX, {keys}}}}}"
        write_compose_task(tmp_path / f"task{index}", compose)
    with make_shell(tmp_path, backend) as env:
        for index, expected in enumerate(cases.values()):
            error = get_reset_error(env, options={"task": f"task{index}"})
            assert f"task `task{index}`: it cannot be started: the service `db` {expected}" in error


def test_reset_waits_until_program_without_health_check_is_idle(tmp_path):
    command = ["sh", "-c", "for i in $(seq 30000); do :; done; exec httpd -f -h /seed/nested"]
    compose = f"services: {{web: {{image: BUSYBOX, command: {json.dumps(command)}}}}}"
    write_compose_task(tmp_path / "service", compose)
    base_image = store.find_image(BUSYBOX_IMAGE)
    image = store.add_layered_image(base_image.diff_ids, {"Entrypoint": command}, None)
    write_task(tmp_path / "entrypoint", "true", f"environment.docker_image = '{image.id}'")
    with make_shell(tmp_path) as env:
        for task_name, host in (("service", "web"), ("entrypoint", "localhost")):
            env.reset(options={"task": task_name})
            assert run_command(env, f"wget -qO- {host}/file") == "from the image\n"


def test_failures_in_start_period_do_not_count(tmp_path):
    compose = """
        services:
          slow:
            image: BUSYBOX
            command: sh -c 'sleep 0.3; touch /ready /out/ready; exec sleep 99'
            healthcheck: {test: test -e /ready, interval: 1ms, retries: 1, start_period: 1m}
            volumes: [out:/out]
          main: {volumes: [out:/out]}
        volumes: {out: {driver: local}}
    """
    with make_shell(write_compose_task(tmp_path, compose)) as env:
        env.reset()
        assert run_command(env, "ls /out") == "ready\n"


def test_later_exit_of_service_is_scored_only_if_agent_caused_it(tmp_path):
    commands = {
        "crashes": "sleep 0.7; touch /out/exited; exit 5",
        "obeys": "until [ -e /out/stop ]; do sleep 0.02; done; touch /out/exited; exit 5",
    }
    for name, command in commands.items():
        compose = f"""
            services:
              main: {{volumes: [out:/out]}}
              db: {{image: BUSYBOX, command: [sh, -c, '{command}'], volumes: [out:/out]}}
            volumes: {{out: }}
        """
        write_compose_task(tmp_path / name, compose, format_reward_script("false"))
    infos = {}
    with make_shell(tmp_path) as env:
        for name in commands:
            env.reset(options={"task": name})
            run_command(env, "touch /out/stop; until [ -e /out/exited ]; do :; done; sleep 0.2")
            infos[name] = env.step("submit")[-1]
    assert "the service `db` exited with status 5" in infos["crashes"]["fault"]
    assert "fault" not in infos["obeys"]
    assert (infos["obeys"]["success"], infos["obeys"]["failed_services"]) == (False, {"db": 5})


def test_services_have_egress_policy_of_main_container(tmp_path, backend):
    with run_host_server() as allowed_server, run_host_server() as other_server:
        compose = f"""
            services:
              fetch:
                image: BUSYBOX
                command: sh -c 'wget -qO- {allowed_server.url}/a; wget -qO- {other_server.url}/b'
              main: {{depends_on: {{fetch: {{condition: service_completed_successfully}}}}}}
        """
        task = write_compose_task(tmp_path, compose)
        with make_shell(task, backend, allowed_domains=[allowed_server.address]) as env:
            error = get_reset_error(env)
        assert "from the host" in error
        assert "It was refused 127.0.0.1" in error
        assert (allowed_server.requests, other_server.requests) == (["/a"], [])
        with make_shell(task, backend) as env:
            get_reset_error(env)
        assert allowed_server.requests == ["/a"]


def test_services_and_volumes_count_toward_one_disk_limit(tmp_path, backend):
    compose = """
        services:
          fill: {image: BUSYBOX, command: dd if=/dev/zero of=/large bs=1M count=20}
          main: {depends_on: {fill: {condition: service_completed_successfully}}}
    """
    with make_shell(write_compose_task(tmp_path, compose), backend, disk_mb=32) as env:
        env.reset()
        output = env.step("dd if=/dev/zero of=/large bs=1M count=20")[0]["output"]
        assert "the disk is full (disk_mb = 32)" in output


def test_service_that_overfills_shared_volume_is_stopped(tmp_path):
    compose = """
        services:
          main: {volumes: [data:/data]}
          fill:
            image: BUSYBOX
            command: sh -c 'for i in $$(seq 99); do head -c 1m /dev/zero; sleep .02; done >/data/a'
            healthcheck: {test: 'false', interval: 10s}
            volumes: [data:/data]
        volumes: {data: }
    """
    with make_shell(write_compose_task(tmp_path, compose), disk_mb=8) as env:
        assert "the service `fill` exited with status 137" in get_reset_error(env)


def test_cancelled_reset_stops_waiting_for_service(tmp_path):
    compose = "services: {db: {image: BUSYBOX, command: sleep 98765, healthcheck: {test: 'false'}}}"
    write_compose_task(tmp_path / "stuck", compose)
    write_compose_task(tmp_path / "works", ONE_SERVER)

    def is_service_running():
        processes = psutil.process_iter(["cmdline"])
        return any(process.info["cmdline"] == ["sleep", "98765"] for process in processes)

    with agentenv.make_vec("Shell-v0", 1, backend="sandbox", config={"task": tmp_path}) as envs:
        envs.reset(options={"task": "works"})
        envs.reset_async(options={"task": "stuck"})
        with pytest.raises(multiprocessing.TimeoutError):
            envs.reset_wait(timeout=0.5)
        wait_until(lambda: not is_service_running())
        envs.reset(options={"task": "works"})
        assert envs.step(["wget -qO- web"])[0]["output"][0] == "page\n"


def test_copy_of_running_services_is_exact_or_refused(tmp_path, backend):
    compose = TWO_SERVERS.replace('{PAGE: "${SECRET}"}', "{PAGE: left}").replace(
        "expose: [80]",
        "command: sh -c 'mkdir -p /www; cat /proc/sys/kernel/random/uuid >>/www/index.html; "
        "exec httpd -f -h /www'",
    )
    with make_shell(write_compose_task(tmp_path / "task", compose), backend) as env:
        env.reset()
        run_command(env, "cd /shared; echo 42 >answer")
        if backend == "sandbox":  # No observation so far shows the random page.
            with pytest.raises(agentenv.EnvError, match=r"Compose services \(right, fetch, left\)"):
                env.fork(1)
        page = run_command(env, "wget -qO- left")
        if backend == "firecracker":
            with env.fork(1) as copies:
                assert copies.step(["wget -qO- left"])[0]["output"][0] == page
        with env.fork(1, include_processes=False) as copies:
            command = "echo 43 >>answer; wget -qO- left/shared/answer; cat /report/page"
            assert copies.step([command])[0]["output"][0] == "42\n43\nright\nfetch\n"
            copied_page = copies.step(["wget -qO- left"])[0]["output"][0]
            assert (copied_page.startswith(page), copied_page.count("\n")) == (True, 2)
        assert run_command(env, "wget -qO- left; cat answer") == f"{page}42\n"


def test_crash_or_save_with_running_services_is_reported(tmp_path):
    task = write_compose_task(tmp_path / "task", ONE_SERVER, format_reward_script("true"))
    with agentenv.make_vec("Shell-v0", 1, backend="sandbox", config={"task": task}) as envs:
        envs.reset(seed=0)
        envs.step(["true"])
        envs.save(tmp_path / "running")
        kill_process(envs.status()[0].pid)
        assert "fault" in envs.step(["true"])[-1]
        envs.reset(seed=0)
        envs.step(["wget -q web"])
        assert envs.step(["submit"])[1][0] == 1
        envs.save(tmp_path / "finished")
    with agentenv.load_vec(tmp_path / "finished") as envs:
        assert envs.call("get_file", "index.html") == (b"page\n",)
        envs.step(["true"])
        assert envs.step(["wget -qO- web"])[0]["output"][0] == "page\n"
    with agentenv.load_vec(tmp_path / "running") as envs:
        assert "fault" in envs.step(["true"])[-1]


def test_separate_verifier_gets_artifacts_of_service(tmp_path):
    toml = """
        artifacts = [{source = "/tmp/dump", service = "web"}]
        verifier.environment_mode = "separate"
        verifier.collect = [{command = "cp /www/index.html /tmp/dump", service = "web"}]
    """
    test = format_reward_script("grep page /tmp/dump && wget -qO- web")
    with make_shell(write_compose_task(tmp_path, ONE_SERVER, test, toml)) as env:
        env.reset()
        assert env.step("submit")[1] == 1


def test_check_builds_services_and_passes_oracle(tmp_path):
    require_programs("buildah")
    compose = """
        services:
          main: {depends_on: {api: {condition: service_healthy}}}
          api:
            build: {context: api, dockerfile: build.txt, target: server, args: {PAGE: 'a "$$b"'}}
    """
    test = format_reward_script("""[ "$(cat /page)" = 'a "$b"' ]""")
    task = write_compose_task(tmp_path, compose, test, solution="wget -qO /page api")
    (task / "environment/api").mkdir()
    (task / "environment/api/build.txt").write_text(
        f"FROM {BUSYBOX_IMAGE} AS server\nARG PAGE=default\nENV PAGE=$PAGE\n"
        f"COPY --from={BUSYBOX_IMAGE} /seed /www\nHEALTHCHECK CMD wget -qO- localhost\n"
        'CMD sleep 0.2; echo "$PAGE" >/www/index.html; exec httpd -f -h /www\n'
        f"FROM {BUSYBOX_IMAGE}\n"
    )
    command = [sys.executable, "-m", "agentenv", "check", task, "--oracle", "--json"]
    (result,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["tasks"]
    assert (result["problem"], result["solution"], result["nothing"]) == ("", 1, 0)


def test_image_of_service_is_locked_while_env_is_open(tmp_path):
    write_compose_task(tmp_path / "a", ONE_SERVER)
    image = add_image_on_base(store.find_image(BUSYBOX_IMAGE), {"id": os.urandom(8).hex()})
    compose = f"services: {{web: {{<<: *web, image: {image.id}}}}}"
    task = write_compose_task(tmp_path / "b", compose)
    for source in (task, tmp_path):  # A set resolves its images at each reset.
        with make_shell(source) as env:
            env.reset(options={"task": "b"})
            with pytest.raises(agentenv.ImageError, match="in use"):
                store.remove_image(image.id)
    store.remove_image(image.id)


@pytest.mark.skipif(os.geteuid() != 0, reason="changing user needs root")
def test_unprivileged_user_runs_and_copies_services(tmp_path):
    task = write_compose_task(tmp_path / "task", TWO_SERVERS)
    source = f"""
        import agentenv
        from support.compose import require_busybox_image
        require_busybox_image()
        config = dict(task={str(task)!r}, task_variables=dict(NAME="", SECRET="left"))
        with agentenv.make("Shell-v0", backend="sandbox", config=config) as env:
            env.reset()
            env.step("echo 42 >/shared/answer")
            with env.fork(1, include_processes=False) as copies:
                print(copies.step(["wget -qO- left right left/shared/answer"])[0]["output"][0])
    """
    env_vars = {"AGENTENV_IMAGES": str(tmp_path / "images")}
    output = run_script(source, *build_unprivileged_prefix(tmp_path), env=env_vars)
    assert output.split() == ["left", "right", "42"]


def test_largest_project_starts_twice_in_one_guest(tmp_path):
    names = [f"web{index}" for index in range(MAX_SERVICES - 1)]
    services = ", ".join(f"{name}: {{<<: *web, environment: [PAGE={name}]}}" for name in names)
    test = format_reward_script(f"wget -qO- {names[-1]}")
    toml = "verifier.environment_mode = 'separate'"
    with make_shell(write_compose_task(tmp_path, f"services: {{{services}}}", test, toml)) as env:
        env.reset()
        assert run_command(env, f"wget -qO- {' '.join(names)}").split() == names
        assert env.step("submit")[1] == 1
