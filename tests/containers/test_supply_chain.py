"""Grype reads the SBOM, and cosign signs the provenance. Neither gets a network."""

import base64
import json
import os
import re
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

from support.runfiles import runfile

from enginekiln.fetch.toolchains import installed

# Products as the National Vulnerability Database names them, and their conda packages.
PRODUCTS = {
    "python:python": "python",
    "openssl:openssl": "openssl",
    "gnu:glibc": "sysroot_linux-64",
    "haxx:curl": "curl",
}


def offline(folder, script, *tools, **variables):
    path = ":".join([*(f"{installed(tool)}/bin" for tool in tools), os.defpath])
    start = [runfile("BWRAP"), "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid"]
    done = subprocess.run(
        [*start, "--proc", "/proc", "bash", "-ec", script],
        cwd=folder,
        env={"PATH": path, "HOME": str(folder), **variables},
        capture_output=True,
        text=True,
        check=False,
    )
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


def grype(folder, words):
    settings = ("DB_AUTO_UPDATE", "DB_VALIDATE_AGE", "DB_VALIDATE_BY_HASH_ON_START")
    variables = {f"GRYPE_{name}": "false" for name in (*settings, "CHECK_FOR_APP_UPDATE")}
    return offline(folder, f"grype {words}", "grype", **variables)


def install_advisories(folder, ranges):
    """Have Grype make an empty database, and add an advisory for each package or CPE."""
    with closing(sqlite3.connect(folder / "empty.db")) as empty, empty:
        columns = "build_timestamp datetime, model integer, revision integer, addition integer"
        empty.execute(f"CREATE TABLE db_metadata ({columns})")
        empty.execute("INSERT INTO db_metadata VALUES ('2026-01-01 00:00:00+00:00', 6, 1, 4)")
    grype(folder, "db import empty.db")
    with closing(sqlite3.connect(next(folder.rglob("vulnerability.db")))) as database, database:

        def add(table, **row):
            marks = ", ".join("?" * len(row))
            line = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks})"
            return database.execute(line, tuple(row.values())).lastrowid

        add("providers", id="nvd")
        for number, (subject, constraint) in enumerate(ranges):
            name = f"TEST-{number}"
            text = add("blobs", value=json.dumps({"id": name}))
            advisory = {"name": name, "status": "active", "provider_id": "nvd", "blob_id": text}
            affected = {"ranges": [{"version": {"constraint": constraint}}]}
            ids = {
                "vulnerability_id": add("vulnerability_handles", **advisory),
                "blob_id": add("blobs", value=json.dumps(affected)),
            }
            vendor, _, product = subject.partition(":")
            if product:
                cpe = add("cpes", part="a", vendor=vendor, product=product)
                add("affected_cpe_handles", cpe_id=cpe, **ids)
            else:
                package = add("packages", ecosystem="python", name=subject)
                add("affected_package_handles", package_id=package, **ids)


def test_grype_matches_the_engine_python_openssl_and_glibc(project, build):
    build()
    # The engine is at the last affected version, and bash is past its own.
    ranges = [("vllm", "<= 9.0"), *((cpe, "< 99") for cpe in PRODUCTS), ("gnu:bash", "< 4.3")]
    install_advisories(project.root, ranges)
    matches = json.loads(grype(project.root, "sbom:image/sbom.cdx.json -o json"))["matches"]
    found = sorted((match["vulnerability"]["id"], match["artifact"]["name"]) for match in matches)
    assert found == [(f"TEST-{n}", name) for n, name in enumerate(["vllm", *PRODUCTS.values()])]


def test_cosign_takes_the_provenance_as_the_manual_says(project, build):
    digest = json.loads((build() / "index.json").read_text())["manifests"][0]["digest"]
    page = Path("docs/supply-chain.md").read_text()
    (commands,) = re.findall(r"(?s)```\n(cosign .*?)```", page)
    script = f"""
    crane registry serve --address 127.0.0.1:5000 2>registry.log &
    trap "kill $!" EXIT
    until grep -q port registry.log; do sleep 0.1; done
    crane push image 127.0.0.1:5000/toy >&2
    IMAGE=127.0.0.1:5000/toy@{digest}
    {commands}
    """
    envelope = json.loads(offline(project.root, script, "cosign", "crane", COSIGN_PASSWORD=""))
    signed = json.loads(base64.b64decode(envelope["payload"]))
    written = json.loads((project.root / "image/provenance.json").read_text())
    assert signed["predicateType"] == written["predicateType"]
    assert signed["predicate"]["buildDefinition"] == written["predicate"]["buildDefinition"]
    assert [subject["digest"] for subject in signed["subject"]] == [{"sha256": digest[7:]}]
