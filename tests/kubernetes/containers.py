"""Runs a pod's container as a local process: its own arguments, variables, volumes and hooks.

This checkout stands for the image. A pod's files live in a directory of its own, and the paths in its
arguments and variables are moved there. Users, limits and read-only file systems are not enforced.
"""

import base64
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pyspark

from tests.servers.object_stores import OFFLINE_ENVIRONMENT
from tests.servers.tools import get_java_home

IMAGE_FILES = Path(__file__).resolve().parents[2] / "infra" / "image"
POD_IP = "127.0.0.1"
TOKEN_DIRECTORY = "/var/run/secrets/kubernetes.io/serviceaccount"


def _make_image_environment():
    offline = {name: value for name, value in OFFLINE_ENVIRONMENT.items() if "ACCESS_KEY" not in name}
    return offline | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}",
        "JAVA_HOME": str(get_java_home()),
        "SPARK_HOME": pyspark.__path__[0],
        # A real pod has an address of its own. These keep Java on loopback, and off the name service.
        "SPARK_LOCAL_IP": POD_IP,
        "SPARK_LOCAL_HOSTNAME": POD_IP,
    }


class Container:
    def __init__(self, plane, pod, directory):
        self._plane, self._pod = plane, pod
        [self.spec] = pod["spec"]["containers"]
        self._namespace = pod["metadata"]["namespace"]
        self._root = directory / pod["metadata"]["uid"]
        self._mounts = {mount["mountPath"]: mount["name"] for mount in self.spec["volumeMounts"]}
        self._message_file = Path(f"{self._root}{self.spec['terminationMessagePath']}")
        self._message_file.parent.mkdir(parents=True)
        self._message_file.touch()
        self._mount_volumes()
        variables = self._build_variables()
        self._environment = _make_image_environment() | {
            n: self._remap_paths(v) for n, v in variables.items()
        }
        self._environment |= self._mount_service_account()
        arguments = [
            self._remap_paths(_expand_variables(argument, variables)) for argument in self.spec["args"]
        ]
        self.lines = []
        self.process = self._start(
            ["/opt/entrypoint.sh", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self.ended = threading.Event()
        threading.Thread(target=self._wait, daemon=True).start()

    @property
    def log(self):
        return "".join(text for _, text in self.lines)

    def get_termination_state(self):
        code = self.process.returncode
        return {"exitCode": code if code >= 0 else 128 - code, "message": self._message_file.read_text()}

    def stop(self, grace_seconds):
        hook = self.spec.get("lifecycle", {}).get("preStop")
        with suppress(subprocess.TimeoutExpired):
            if hook and grace_seconds:
                self._start(hook["exec"]["command"]).wait(grace_seconds)
            if grace_seconds:
                self.process.terminate()
                self.process.wait(grace_seconds)
        self.process.kill()

    def _start(self, command, **options):
        program = IMAGE_FILES / Path(command[0]).relative_to("/opt")
        return subprocess.Popen(
            [program, *command[1:]],
            env=self._environment,
            cwd=self._remap_paths(self.spec["workingDir"]),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        )

    def _wait(self):
        reader = threading.Thread(target=self._read_log, daemon=True)
        reader.start()
        self.process.wait()
        # As in a container, nothing outlives the first process. Python workers have a group of their own.
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError):
                if os.getsid(int(pid)) == self.process.pid:
                    os.kill(int(pid), signal.SIGKILL)
        reader.join()
        self.ended.set()

    def _read_log(self):
        log_path = self._root.with_name(f"{self._pod['metadata']['name']}.log")
        with self.process.stdout as output, log_path.open("wb", buffering=0) as copy:
            for line in output:
                copy.write(line)
                timestamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")
                self.lines.append((timestamp, line.decode(errors="replace")))

    def _remap_paths(self, text):
        """A path that another pod passed on means the same place in this pod."""
        normalized = re.sub(rf"{re.escape(str(self._root.parent))}/[0-9a-f-]{{36}}", "\0", text)
        mounted = "|".join(map(re.escape, [*self._mounts, self.spec["terminationMessagePath"]]))
        remapped = re.sub(rf"^(?=({mounted})(/|$))|\0(?=({mounted})(/|$))", str(self._root), normalized)
        return remapped.replace("\0", "")

    def _read_data(self, kind, name):
        data = self._plane.request("GET", f"/api/v1/namespaces/{self._namespace}/{kind}/{name}")["data"]
        return {k: base64.b64decode(v).decode() for k, v in data.items()} if kind == "secrets" else data

    def _mount_volumes(self):
        volumes = {volume["name"]: volume for volume in self._pod["spec"]["volumes"]}
        for path, name in self._mounts.items():
            target = Path(f"{self._root}{path}")
            target.mkdir(parents=True, exist_ok=True)
            sources = volumes[name].get("projected", {}).get("sources", [volumes[name]])
            for source in sources if path != TOKEN_DIRECTORY else ():
                for field, kind in (("configMap", "configmaps"), ("secret", "secrets")):
                    if reference := source.get(field):
                        for file, text in self._read_data(
                            kind, reference.get("name") or reference["secretName"]
                        ).items():
                            (target / file).write_text(text)

    def _build_variables(self):
        fields = {"metadata.name": self._pod["metadata"]["name"], "status.podIP": POD_IP}
        variables = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(self._plane.port)}
        for source in self.spec.get("envFrom", ()):
            variables |= self._read_data("secrets", source["secretRef"]["name"])
        for variable in self.spec["env"]:
            if "valueFrom" in variable:
                variables[variable["name"]] = fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            else:
                variables[variable["name"]] = _expand_variables(variable.get("value", ""), variables)
        return variables

    def _mount_service_account(self):
        """Clients look for the token at a fixed path, so here they get it in a kubeconfig."""
        account = self._pod["spec"]["serviceAccountName"]
        token = (
            self._plane.create_token(self._namespace, account) if TOKEN_DIRECTORY in self._mounts else "none"
        )
        file = self._plane.write_kubeconfig(self._root / "kubeconfig", token, self._namespace)
        return {"KUBECONFIG": str(file), "KUBERNETES_AUTH_TRYSERVICEACCOUNT": "false"}


def _expand_variables(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables.get(match[1], match[0]), text)
