import subprocess
import sys
from pathlib import Path

import pytest

from accelsvc.api import app
from accelsvc.common import config
from accelsvc.db.engine import Database
from accelsvc.model.errors import ConfigError

ROOT = Path(__file__).parents[2]


def load(path, content):
    path.write_bytes(content)
    conf = config.new()
    app.register_opts(conf)
    return config.load(conf, ["--config-file", str(path)])


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf[api]\nport = 7\n",
        b"[api]\r\nport=7",
        b"[API]\nport = '7'  \n",
        b"# caf\xc3\xa9\n[api]\nport: 7\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    assert load(tmp_path / "a.conf", content).api.port == 7


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"[api]\nport = many\n", "[api] port"),
        (b"[api]\nworkers = 0\n", "[api] workers"),
        (b"[conductor]\norphan_grace = nan\n", "[conductor] orphan_grace"),
        (b"[conductor]\nhost_down_after =\n", "[conductor] host_down_after: is empty"),
        (b"[agent]\nsysfs_root =\n", "[agent] sysfs_root: is empty"),
        (b"[conductor]\norphan_grase = 5\n", "did you mean [conductor] orphan_grace?"),
        (b"[DEFAULT]\nreport_interval = 5\n", "did you mean [agent] report_interval?"),
        (b"[conducter]\n", "did you mean [conductor]?"),
        (b"[database]\nmax_pool_size = x\n", "[database] max_pool_size"),
        (b"[database]\nconnection = mysql://u:pa$secret@h/d\n", "[database] connection"),
        (b"[database]\nsecret\n", "line 2"),
        ("[api]\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_option(tmp_path, content, words):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path / "a.conf", content)
    message = str(caught.value)
    assert message.startswith(f"{tmp_path}/a.conf: ") and words in message
    assert "\n" not in message and "secret" not in message


@pytest.mark.parametrize("connection", [b"", b"u:secret@h", b"oracle+nothing://u:secret@h/d", b"sqlite://"])
def test_a_bad_connection_is_named_but_not_shown(tmp_path, connection):
    with pytest.raises(ConfigError, match=r"a.conf: \[database\] connection") as caught:
        Database(load(tmp_path / "a.conf", b"[database]\nconnection = " + connection))
    assert "secret" not in str(caught.value)


def test_reloading_takes_mutable_options_unless_the_file_has_gone_bad(tmp_path):
    conf = load(path := tmp_path / "a.conf", b"[conductor]\norphan_grace = 1\n")
    for value, expected in ((b"2", 2), (b"soon", 2)):
        path.write_bytes(b"[conductor]\norphan_grace = " + value)
        config.reload(conf)
        assert conf.conductor.orphan_grace == expected


def test_the_generated_files_are_current_and_the_sample_loads(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools/generate.py", tmp_path], check=True, capture_output=True)
    for name in ("policy.yaml.sample", "openapi.json"):
        assert (tmp_path / name).read_text() == (ROOT / "etc" / name).read_text(), "run tox -e generate"
    # The other sections are the libraries', and change with their releases.
    fresh, kept = ((folder / "accelsvc.conf.sample").read_text() for folder in (tmp_path, ROOT / "etc"))
    for section in ("agent", "api", "conductor", "database"):
        assert fresh.split(f"\n[{section}]")[1].split("\n[")[0] in kept, "run tox -e generate"
    assert load(tmp_path / "a.conf", kept.encode()).api.port == 6666
