"""Reading Compose files. The expected values follow the Compose specification."""

import logging
import textwrap

import pytest

import agentenv
from agentenv.images import dockerfile, sources
from agentenv.task_envs import harbor_compose, harbor_tasks
from agentenv.task_envs.compose import specs
from agentenv.task_envs.compose.interpolation import Interpolator
from agentenv_guest.tasks.compose.spec import HealthProbe, VolumeMount
from support.helpers import PROJECT_ROOT
from support.images import create_layer, write_oci_layout
from support.tasks import write_task


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def load_service(tmp_path, keys, **options):
    text = f"services: {{app: {{image: base, {keys}}}}}\nvolumes: {{data: }}"
    return agentenv.load_compose(write_file(tmp_path / "compose.yaml", text), **options).get_main()


def test_interpolation_follows_specification():
    interpolator = Interpolator({"SET": "value", "EMPTY": "", "DOLLAR": "$SET"})
    expected_texts = {
        "$SET/${SET}x $DOLLAR": "value/valuex $SET",
        "$$SET $$$SET $${SET} 5$ $(id) $1": "$SET $value ${SET} 5$ $(id) $1",
        "${EMPTY:-a} ${EMPTY-b} ${NONE-c} ${SET:-d}": "a  c value",
        "${EMPTY:+a} ${EMPTY+b} ${NONE+c} ${SET:+d}": " b  d",
        '${NONE:-${EMPTY:-$SET}}} ${NONE:-{"a": 1}}': 'value} {"a": 1}',
        "${EMPTY?error}${SET:?error}${SET:-${NONE?unused}}$UNSET": "valuevalue",
    }
    assert {text: interpolator.expand(text) for text in expected_texts} == expected_texts
    assert interpolator.unset_names == {"UNSET"}


def test_env_file_gives_defaults_and_process_environment_is_not_read(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HOST_SECRET", "secret")
    (tmp_path / ".env").write_text(
        "# comment\n\nA=from file\nexport B = $A#1 # comment\nC='$A # \\n'\r\n"
        'D="two\\nlines \\$A ${A}" # comment\nE=\nF\nG=#1\nH= # comment'
    )
    names = "A, B, C, D, E, F, G, H, HOST_SECRET, 'X=$HOST_SECRET'"
    with caplog.at_level(logging.WARNING, "agentenv"):
        service = load_service(tmp_path, f"environment: [{names}]", variables={"A": "a"})
    assert service.env_vars == {
        "A": "a",
        "B": "a#1",
        "C": "$A # \\n",
        "D": "two\nlines $A a",
        "E": "",
        "F": None,
        "G": "#1",
        "H": "",
        "HOST_SECRET": None,
        "X": "",
    }
    assert "are not set, and so are empty: HOST_SECRET" in caplog.text


def test_list_and_map_forms_are_equivalent(tmp_path):
    short_form = """
        services:
          main:
            build: .
            command: run --name "a b" ''
            environment: [PORT=0800, a.b=true, GIVEN, EMPTY=]
            depends_on: [db]
            healthcheck: {test: a || b, interval: 1m30s, retries: "2"}
            volumes: ["data:/data/:ro"]
          db: {image: base}
        volumes: {data: }
    """
    long_form = """
        version: 3.9
        x-shared: &shared {image: base}
        services:
          db: {<<: *shared, x-note: {any: thing}, expose: [5432, 80-90/udp]}
          main:
            build: {context: ., dockerfile: Dockerfile}
            command: [run, --name, a b, ""]
            environment: {PORT: 0800, a.b: true, GIVEN: , EMPTY: ""}
            depends_on: {db: {condition: service_started}, absent: {required: false}}
            healthcheck: {test: [CMD-SHELL, a || b], interval: 90000ms, retries: 2}
            volumes: [{type: volume, source: data, target: /data, read_only: true}]
        volumes: {data: {}}
    """
    (tmp_path / "Dockerfile").touch()
    first, second = (
        agentenv.load_compose(write_file(tmp_path / "compose.yml", text), {"GIVEN": "g"})
        for text in (short_form, long_form)
    )
    assert first == second
    assert list(first.services) == ["db", "main"]
    main = first.get_main()
    assert (main.image_source, main.command) == (tmp_path, ["run", "--name", "a b", ""])
    assert main.env_vars == {"PORT": "0800", "a.b": "true", "GIVEN": "g", "EMPTY": ""}
    assert main.volume_mounts == [VolumeMount("data", "/data", True)]
    probe = HealthProbe(["/bin/sh", "-c", "a || b"], 90, 30, 0, 2)
    assert specs.build_health_probe(main, {}) == probe


def test_later_files_merge_mappings_and_replace_commands(tmp_path):
    (tmp_path / "Dockerfile").touch()
    first = "services: {a: {image: tag}, b: {command: x y, environment: [A=1, B=1], image: tag}}"
    second = "services: {b: {command: [z], environment: {B: 2}, build: ., x-default: true}}"
    paths = [write_file(tmp_path / "a.yaml", first), write_file(tmp_path / "b/b.yaml", second)]
    project = agentenv.load_compose(paths)
    assert project.main_service == "b"
    assert (project.get_main().command, project.get_main().env_vars) == (
        ["z"],
        {"A": "1", "B": "2"},
    )
    assert project.list_sidecar_images() == [tmp_path]
    assert agentenv.load_compose(paths, main_service="a").main_service == "a"


def test_service_overrides_defaults_of_image(tmp_path):
    health_check = {"Test": ["CMD", "probe"], "Interval": 2_000_000_000, "Retries": 7}
    config = {"Entrypoint": ["init"], "Cmd": ["serve"], "Env": ["A=1", "B=1"]}
    layers = [create_layer("file")]
    plain_image = sources.import_path(write_oci_layout(tmp_path / "a", layers, config))
    config["Healthcheck"] = health_check
    image = sources.import_path(write_oci_layout(tmp_path / "b", layers, config))
    assert image.id == plain_image.id  # Older saves hold this id.
    expected_commands = {
        "command: null": ["init", "serve"],
        "command: other": ["init", "other"],
        "command: ''": ["init"],
        "command: 'a \"b;#\" c#d 2>&1 && e'": ["init", "a", "b;#", "c#d"],
        "entrypoint: other": ["other"],
        "entrypoint: [], command: other": ["other"],
    }
    for keys, expected in expected_commands.items():
        merged = specs.apply_service(load_service(tmp_path, keys), image.config)
        assert merged["Entrypoint"] + merged["Cmd"] == expected
    service = load_service(tmp_path, "environment: [A, C=2], healthcheck: {timeout: .5s}")
    assert specs.apply_service(service, image.config)["Env"] == ["B=1", "C=2"]
    assert specs.build_health_probe(service, image.config) == HealthProbe(["probe"], 2, 0.5, 0, 7)
    for keys in ("healthcheck: {disable: true}", "healthcheck: {test: [NONE]}"):
        assert specs.build_health_probe(load_service(tmp_path, keys), image.config) is None


def test_unsupported_or_invalid_key_is_refused_by_name(tmp_path):
    expected_errors = {
        "ports: [80], privileged: true": "services.app.ports, services.app.privileged: AgentENV",
        "enviroment: []": "does not support this Compose key. Did you mean",
        "build: {ssh: [default]}": "services.app.build.ssh: AgentENV does not support",
        "build: 'https://example.com/a.git'": "does not support a remote context",
        "build: missing": "services.app.build: there is no file",
        "volumes: ['./a:/a']": "services.app.volumes.0: AgentENV does not support the bind mount",
        "volumes: [{type: tmpfs, target: /a}]": "volumes.0.type: expected volume",
        "volumes: ['other:/a']": "has no volume 'other'",
        "volumes: ['data:/a', /a/b]": r"a volume \(/a/b\) inside another",
        "volumes: ['data:a']": "expected an absolute path",
        "healthcheck: {interval: 5}": "healthcheck.interval: expected a duration",
        "healthcheck: {test: [curl, x]}": "healthcheck.test: expected a string",
        "depends_on: [db]": "there is no service 'db'",
        "depends_on: [app]": "a cycle, app -> app",
        "depends_on: {app: {condition: ready}}": "depends_on.app.condition: expected",
        "command: 'echo \"a'": "services.app.command: expected a command whose quotes",
        "command: '${A'": "services.app.command: .* no closing brace",
        "command: '${A/b/c}'": "is not a valid variable",
        "command: '${KEY:?get one}'": "the variable KEY is required: get one",
        "expose: [http]": "expose.0: expected a port",
        "environment: A=1": "environment: expected a mapping",
    }
    for keys, expected in expected_errors.items():
        with pytest.raises(agentenv.ScenarioError, match=f"compose.yaml: .*{expected}"):
            load_service(tmp_path, keys)
    for text, expected in {
        "": "expected at least one service",
        "networks: {}": "networks: AgentENV does not support",
        "volumes: {a: {external: true}}": "volumes.a.external: AgentENV does not support",
        "services: {main: , db: }": "services.db: expected the key `image` or `build`",
    }.items():
        with pytest.raises(agentenv.ScenarioError, match=expected):
            agentenv.load_compose(write_file(tmp_path / "compose.yaml", text))


def test_task_overlays_main_and_cannot_build_outside_its_directory(tmp_path):
    task = write_task(tmp_path / "task", "true", "[environment.env]\nMODE = 'fast'")
    write_file(task / "environment/Dockerfile", "")
    write_file(tmp_path / "outside/Dockerfile", "")
    compose_path = task / "environment/docker-compose.yaml"
    write_file(compose_path, "services: {db: {image: $MAIN_IMAGE_NAME, command: $MODE}}")
    environment = harbor_tasks.read_task(task, {}).environment
    assert environment.image_source == environment.compose.services["db"].image_source
    assert environment.image_source == task / "environment"
    assert environment.compose.services["db"].command == ["fast"]
    (task / "environment/link").symlink_to(tmp_path / "outside")
    for build in ("../../outside", "link", "{dockerfile: link/Dockerfile}"):
        write_file(compose_path, f"services: {{db: {{build: {build}}}}}")
        with pytest.raises(agentenv.ScenarioError, match="is outside the task's directory"):
            harbor_tasks.read_task(task, {})
    write_file(compose_path, "services: {db: {image: a}}")
    extra_path = write_file(tmp_path / "extra.yaml", "services: {db: {build: .}}")
    arguments = task, task / "environment", environment.settings, {}, [extra_path]
    assert harbor_compose.read_project(*arguments).list_sidecar_images() == [task / "environment"]
    compose_path.rename(compose_path.with_suffix(".yml"))
    with pytest.raises(agentenv.ScenarioError, match=r"Harbor reads only docker-compose\.yaml"):
        harbor_tasks.read_task(task, {})


def test_copy_from_image_is_resolved_as_base_image():
    text = "FROM a AS one\nFROM b\nCOPY --from=one x y\nCOPY --from=0 x y\nCOPY --link --from=c x y"
    instructions = dockerfile.replace_bases(dockerfile.parse_instructions(text), str.upper)
    assert [item.source for item in instructions][2:] == [
        *("COPY --from=one x y", "COPY --from=0 x y", "COPY --link --from=C x y")
    ]
    with pytest.raises(agentenv.ImageError, match="no stage named 'two'"):
        dockerfile.apply_build_options(text, {}, "two")


def test_documented_compose_file_loads(tmp_path):
    page = (PROJECT_ROOT / "docs/guides/compose.md").read_text()
    path = write_file(tmp_path / "compose.yaml", page.split("```yml\n")[1].partition("```")[0])
    write_file(tmp_path / "api/Dockerfile", "")
    assert agentenv.load_compose(path).services["api"].env_vars == {"TOKEN": "test"}
