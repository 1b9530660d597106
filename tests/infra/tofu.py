"""OpenTofu on a copy of infra/aws, with the real provider, against moto."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.servers.tools import get_package_prefix, get_tool_path

MODULE = Path(__file__).resolve().parents[2] / "infra" / "aws"


class Tofu:
    def __init__(self, directory, server):
        self.directory = directory
        for file in MODULE.glob("*.tf"):
            shutil.copy(file, directory)
        plugins = directory / "plugins"
        # The package files the provider under Terraform's registry.
        [provider] = get_package_prefix("terraform-provider-aws").glob("plugins/*/hashicorp/aws/*/*")
        link = plugins.joinpath("registry.opentofu.org", *provider.parts[-4:])
        link.parent.mkdir(parents=True)
        link.symlink_to(provider)
        self._environment = server.environment | {
            "HOME": str(directory),
            "PATH": os.defpath,
            # S3 Control puts the account before the endpoint's host. As its own proxy, moto gets that too.
            "HTTP_PROXY": server.endpoint,
            "HTTPS_PROXY": server.endpoint,
        }
        self.run("init", f"-plugin-dir={plugins}")

    def run(self, *arguments, expected_exit_code=0, **variables):
        (self.directory / "test.auto.tfvars.json").write_text(json.dumps(variables))
        result = subprocess.run(
            [get_tool_path("tofu"), *arguments, "-no-color"],
            cwd=self.directory,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert result.returncode == expected_exit_code, result.stdout[-3000:] + result.stderr
        return result

    def read_outputs(self):
        return {
            name: output["value"] for name, output in json.loads(self.run("output", "-json").stdout).items()
        }

    def plan_resources(self, **variables):
        """What a first apply would create, by address."""
        self.run("plan", "-state=none.tfstate", "-out=plan", **variables)
        changes = json.loads(self.run("show", "-json", "-plan=plan", **variables).stdout)["resource_changes"]
        return {change["address"]: change["change"]["after"] for change in changes}
