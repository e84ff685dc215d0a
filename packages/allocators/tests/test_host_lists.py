import pytest

from monarch.job import (
    KubernetesJob,
    ProcessJob,
    RayJob,
    SlurmJob,
    SSHJob,
    parse_hosts,
    parse_options,
    read_hosts,
)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a,b", "a b"),
        ("  a ,\tb ;c,\r\n\r\n# d\r\ne # f\r\n", "a b c e"),
        ("\ufeffa", "a"),
        ("node[01-03,7]", "node01 node02 node03 node7"),
        ("n[9-10],m[1, 3 - 4]", "n9 n10 m1 m3 m4"),
        ("r[1-2]n[08-09].lan", "r1n08.lan r1n09.lan r2n08.lan r2n09.lan"),
        ("me@gpu[1-2]:2222", "me@gpu1:2222 me@gpu2:2222"),
        ("10.0.0.[1-2] ::1 [fd00::1]:22", "10.0.0.1 10.0.0.2 ::1 [fd00::1]:22"),
        ("a slots=8\nb slots = 4 max_slots=8", "a b"),
        (["a b", "c[1-2]"], "a b c1 c2"),
        ("# none", ""),
    ],
)
def test_hosts_as_people_type_them(text, hosts):
    assert parse_hosts(text) == hosts.split()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("node[1-", "do not pair up"),
        ("node1]", "do not pair up"),
        ("node[4-1]", "rising numbers"),
        ("node[a-c]", "rising numbers"),
        ("node[]", "rising numbers"),
        ("n[1-99999999999]", "Check its ranges"),
        ("a[1-2000]b[1-2000]", "Check its ranges"),
        ("-v", "is not a host"),
        ("-v@host", "is not a host"),
        ("host:99999", "is not a host"),
        ("tcp://host:1", "is not a host"),
    ],
)
def test_a_bad_host_list_is_explained(text, problem):
    with pytest.raises(ValueError, match=problem):
        parse_hosts(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_host_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "hosts").write_bytes("# café\r\nn[1-2]\r\n".encode(encoding))
    assert read_hosts(tmp_path / "hosts") == ["n1", "n2"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a=1,b=2", {"a": "1", "b": "2"}),
        (" a = 1 , b = two words,\r\n# c=3\r\nd= # why", {"a": "1", "b": "two words", "d": ""}),
        ("meshes=a:1:cpu,b:2:cpu mail-user=x", {"meshes": "a:1:cpu,b:2:cpu", "mail-user": "x"}),
        ("""a="x, b=y # z" c='' d=it's""", {"a": "x, b=y # z", "c": "", "d": "it's"}),
        (["env=A=1", "a=1", "a=#2"], {"env": "A=1", "a": "#2"}),
    ],
)
def test_options_as_people_type_them(text, options):
    assert parse_options(text) == options


@pytest.mark.parametrize("text", ["partition", "=1", "two words=1"])
def test_a_bad_option_is_explained(text):
    with pytest.raises(ValueError, match="Write key=value"):
        parse_options(text)


@pytest.mark.parametrize(
    ("mistake", "kind", "problem"),
    [
        (lambda: ProcessJob({"a": 0}), ValueError, "whole number of hosts"),
        (lambda: ProcessJob(["a"]), TypeError, "must be a dict"),
        (lambda: ProcessJob({"a": 1}).add_mesh("a", 1), ValueError, "already has a mesh"),
        (lambda: ProcessJob().apply("x.py"), RuntimeError, "cannot run batch-mode scripts"),
        (lambda: SSHJob().apply(), ValueError, "has no hosts"),
        (lambda: SSHJob(["a"]), TypeError, "hosts="),
        (lambda: SSHJob(hosts="# none"), ValueError, "is empty"),
        (lambda: SSHJob(hosts={"a": "n1", "b": "n[1-2]"}), ValueError, "n1 is listed twice"),
        (lambda: SlurmJob(monarch_port=0), ValueError, "A port is"),
        (lambda: SlurmJob(job_name="a\nb"), ValueError, "one line"),
        (lambda: SlurmJob({"a": 1}).apply("absent.py"), FileNotFoundError, "neither a file"),
        (lambda: RayJob(strategy="near"), ValueError, "strategy must be"),
        (lambda: RayJob(cpus_per_host=0), ValueError, "positive amount"),
        (lambda: KubernetesJob().add_mesh("My_mesh", 1), ValueError, "lowercase alphanumeric"),
        (
            lambda: KubernetesJob().add_mesh("a", 1, image_spec="i", pod_template={}),
            ValueError,
            "not both",
        ),
    ],
)
def test_a_badly_described_job_is_refused_before_anything_starts(mistake, kind, problem):
    with pytest.raises(kind, match=problem):
        mistake()
