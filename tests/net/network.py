"""Hosts for the tests: network namespaces of their own making, joined by a bridge.

Where those are not allowed, `Loopback` stands in, with a host id for each host.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

TESTS = Path(__file__).parents[1]


class Hosts:
    def __init__(self):
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def spawn(self, command, **options):
        process = self._stack.enter_context(
            subprocess.Popen([str(word) for word in command], text=True, **options)
        )
        self._stack.callback(process.kill)
        return process

    def start(self, host, command, **variables):
        """Runs a command on a host, with pipes for its input and output."""
        prefix, own = self.way_into(host)
        search_path = os.pathsep.join([str(TESTS), *sys.path])
        environment = (
            os.environ
            | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
            # Or a launcher's job would make a key file in the real home folder.
            | {"ALLFOLD_SECRET": "a secret for tests"}
            | own
            | variables
        )
        return self.spawn(
            [*prefix, *command], env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def start_ranks(self, layout, program, *arguments, **variables):
        """Runs a function of programs.py, or MODULE.FUNCTION, on each rank of a layout: "aab".

        Rank 0 makes the unique id, and it travels through pipes.
        """
        ranks = [
            self.start(
                ord(letter) - ord("a"),
                [sys.executable, "-m", "net.programs", len(layout), rank, program, *arguments],
                **variables,
            )
            for rank, letter in enumerate(layout)
        ]
        unique_id = ranks[0].stdout.readline()
        for rank in ranks[1:]:
            print(unique_id.strip(), file=rank.stdin, flush=True)
        return ranks


class Loopback(Hosts):
    def way_into(self, host):
        return [], {"ALLFOLD_INTERFACE": "lo", "ALLFOLD_HOST_ID": str(host)}


class Namespaces(Hosts):
    """Host h has the interface eth0, at 10.9.0.(h + 1) or at fd09::(h + 1).

    A dead end is an interface that is listed before it, with the same address on every host.
    """

    def __init__(self, count, ipv6=False, dead_end=False):
        super().__init__()
        self._as_user = os.geteuid() != 0
        self.ipv6 = ipv6
        self._needs_own_sysfs = False
        try:
            self._switch = self._hold(["unshare", *(["-Ur"] if self._as_user else []), "-n"])
            self._ip(self._switch, "link add switch type bridge", "link set switch up")
            self._holders = [
                self._hold([*self._enter(self._switch), "unshare", "-n"]) for _ in range(count)
            ]
            for host in range(count):
                if dead_end:
                    self.ip(
                        host,
                        "link add dead0 type veth peer name dead1",
                        "address add 10.8.0.1/24 dev dead0",
                        "link set dead0 up",
                        "link set dead1 up",
                    )
                # With this index, eth0 is listed after the interfaces that a test adds.
                port = f"port{host} netns {self._switch}"
                self.ip(host, f"link add eth0 index 1000 type veth peer name {port}")
                self._ip(self._switch, f"link set port{host} master switch up")
                suffix = "/64 dev eth0 nodad" if ipv6 else "/24 dev eth0"
                self.ip(
                    host,
                    f"address add {self.address(host)}{suffix}",
                    "link set eth0 up",
                    "link set lo up",
                )
            for holder in self._holders:
                self._wait_for_carrier(holder)
        except BaseException:
            self._stack.close()
            raise

    def _hold(self, prefix):
        holder = self.spawn(
            [*prefix, "sh", "-c", "echo ready; read line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if holder.stdout.readline() != "ready\n":
            raise OSError("could not make a network namespace")
        return holder.pid

    def _enter(self, pid):
        return [
            "nsenter",
            "-t",
            str(pid),
            "-n",
            *(["-U", "--preserve-credentials"] if self._as_user else []),
        ]

    def _ip(self, pid, *commands):
        subprocess.run(
            [*self._enter(pid), "ip", "-batch", "-"],
            input="\n".join(commands),
            text=True,
            check=True,
        )

    def _wait_for_carrier(self, pid, name="eth0"):
        """The kernel reports it up to a second late, and UCX passes over an interface without."""
        command = [*self._enter(pid), "ip", "link", "show", name]
        while "state UP" not in subprocess.check_output(command, text=True):
            time.sleep(0.02)

    def ip(self, host, *commands):
        self._ip(self._holders[host], *commands)

    def add_dead_ends(self, host, interfaces):
        """Interfaces with a carrier that lead nowhere, from a mapping of names to addresses."""
        for name, address in interfaces.items():
            self.ip(
                host,
                f"link add {name} type veth peer name x{name}",
                f"address add {address} dev {name}{' nodad' * (':' in address)}",
                f"link set {name} up",
                f"link set x{name} up",
            )
        for name in interfaces:
            self._wait_for_carrier(self._holders[host], name)

    def move_address_to_bridge(self, host):
        self._needs_own_sysfs = True
        self.ip(
            host,
            "address flush dev eth0",
            "link add br0 type bridge",
            "link set eth0 master br0",
            f"address add {self.address(host)}/24 dev br0",
            "link set br0 up",
        )
        self._wait_for_carrier(self._holders[host], "br0")

    def link(self, name, one, other, subnet):
        """A cable between two hosts. Host h has the address `subnet`.(h + 1) on it."""
        self._needs_own_sysfs = True
        self.ip(one, f"link add {name} type veth peer name {name} netns {self._holders[other]}")
        for host in (one, other):
            self.ip(host, f"address add {subnet}.{host + 1}/24 dev {name}", f"link set {name} up")
        for host in (one, other):
            self._wait_for_carrier(self._holders[host], name)

    def add_switch(self, name, subnet, isolated=()):
        """Another network of all hosts. Those that are `isolated` do not reach each other."""
        self._needs_own_sysfs = True
        self._ip(self._switch, f"link add {name} type bridge", f"link set {name} up")
        for host in range(len(self._holders)):
            port = f"{name}port{host}"
            self.ip(
                host,
                f"link add {name} type veth peer name {port} netns {self._switch}",
                f"address add {subnet}.{host + 1}/24 dev {name}",
                f"link set {name} up",
            )
            self._ip(self._switch, f"link set {port} master {name} up")
            if host in isolated:
                self._ip(self._switch, f"link set {port} type bridge_slave isolated on")
        for holder in self._holders:
            self._wait_for_carrier(holder, name)

    def set_cable(self, port, state):
        """Sets a switch's port "up" or "down", which gives or takes the host's carrier."""
        self._ip(self._switch, f"link set {port} {state}")

    def keep_outer_sysfs(self):
        """As `nsenter --net` does."""
        self._needs_own_sysfs = False

    def address(self, host):
        return f"fd09::{host + 1}" if self.ipv6 else f"10.9.0.{host + 1}"

    def way_into(self, host):
        # UCX uses only the interfaces that /sys/class/net lists.
        mount = ["unshare", "-m", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]
        return self._enter(self._holders[host]) + mount * self._needs_own_sysfs, {}

    def mpirun(self, folder, ranks_per_host):
        """Open MPI 4's command line for host 0. A script in `folder` stands in for ssh."""
        agent = Path(folder, "agent")
        lines = ["#!/bin/sh", "host=$1; shift", "case $host in"]
        for host, holder in enumerate(self._holders):
            # Open MPI tells hosts apart by their names.
            shell = f'unshare -u sh -c "hostname host{host}; $*"'
            lines.append(f"{self.address(host)}) exec nsenter -t {holder} -n {shell};;")
        agent.write_text("\n".join([*lines, "esac\n"]))
        agent.chmod(0o755)
        slots = ",".join(
            f"{self.address(host)}:{ranks_per_host}" for host in range(len(self._holders))
        )
        options = {
            "plm_rsh_agent": agent,
            "plm_rsh_no_tree_spawn": 1,
            "pml": "ob1",
            "btl": "self,vader,tcp",
            "btl_tcp_if_include": "eth0",
            "oob_tcp_if_include": "eth0",
        }
        command = [
            "env",
            "HWLOC_COMPONENTS=-gl",
            "mpirun",
            "--allow-run-as-root",
            "--bind-to",
            "none",
            "--host",
            slots,
        ]
        return command + [word for pair in options.items() for word in ("--mca", *pair)]

    def cut(self, host):
        """Its packets vanish, and nobody is told. Returns when."""
        self._ip(self._switch, f"link set port{host} nomaster")
        return time.monotonic()

    def cut_connections(self, host):
        """What it sends on its present TCP connections vanishes. New ones work."""
        tables = Path(f"/proc/{self._holders[host]}/net").glob("tcp*")
        sockets = [line for table in tables for line in table.read_text().splitlines()[1:]]
        ports = [[int(end.split(":")[1], 16) for end in line.split()[1:3]] for line in sockets]
        self.ip(
            host,
            "neighbour add 10.9.0.254 lladdr 02:00:00:00:00:01 nud permanent dev eth0",
            "route add default via 10.9.0.254 table 1",
            *(f"rule add sport {own} dport {other} table 1" for own, other in ports if other),
        )

    def limit_rate(self, host, rate):
        """Of all that the host sends, such as "40mbit"."""
        limit = f"tc qdisc add dev eth0 root tbf rate {rate} burst 16k latency 200ms"
        subprocess.run([*self._enter(self._holders[host]), *limit.split()], check=True)

    def block(self, source, target):
        """What one host sends to another vanishes. The other direction still works."""
        self.ip(
            source,
            f"neighbour replace {self.address(target)} lladdr 02:00:00:00:00:01 "
            "nud permanent dev eth0",
        )

    def mend(self):
        """Undoes every `cut` and `block`."""
        for host in range(len(self._holders)):
            self._ip(self._switch, f"link set port{host} master switch")
            self.ip(host, "neighbour flush dev eth0 nud all")

    def move_to(self, host):
        """For a forked child, which has one thread."""
        for kind in ["user"] * self._as_user + ["net"]:
            with open(f"/proc/{self._holders[host]}/ns/{kind}") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
                    raise OSError(ctypes.get_errno(), "could not enter a namespace")
        self._as_user = False

    def bytes_sent(self, host, interface="eth0"):
        lines = Path(f"/proc/{self._holders[host]}/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if line.split()[0] == f"{interface}:")


def finish(processes, timeout=100):
    """Their lines of output, once all have ended well."""
    outputs = [process.communicate(timeout=timeout)[0].splitlines() for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return outputs
