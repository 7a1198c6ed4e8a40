"""A Slurm cluster whose nodes are network namespaces, with all its files in one folder."""

import os
import subprocess
import time

CONFIGURATION = """
ClusterName=tests
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_min_interval=0,batch_sched_delay=0
NodeName=node[0-{last}] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


class Cluster:
    """Node h is called node<h>. As on Debian, a node's own name means 127.0.1.1 to itself."""

    def __init__(self, network, count, folder):
        self._network, self._folder = network, folder
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, last=count - 1))
        # Version 2 of this plug-in would ask systemd for a cgroup, though none is used.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        for node in range(count):
            lines = [
                f"{'127.0.1.1' if other == node else network.address(other)} node{other}\n"
                for other in range(count)
            ]
            (folder / f"hosts{node}").write_text("".join(["127.0.0.1 localhost\n", *lines]))

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{ending}" for option, ending in files.items()]
        self.start(0, ["munged", "--foreground", "--force", *options])
        wait_until((folder / "munge.socket").exists)
        self.start(0, ["slurmctld", "-D"])
        for node in range(count):
            self.start(node, ["slurmd", "-D", "-N", f"node{node}"])
        states = ["sinfo", "--noheader", "--Node", "--format=%t"]
        wait_until(lambda: self.start(0, states).communicate()[0].split() == ["idle"] * count)

    def start(self, node, command, **variables):
        """It gets a PID namespace, so that whatever it starts ends with it."""
        script = (
            f"hostname node{node} && mount --bind {self._folder}/hosts{node} /etc/hosts "
            '&& exec "$@"'
        )
        unshare = ["unshare", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"]
        return self._network.start(
            node,
            [*unshare, "sh", "-c", script, "sh", *command],
            SLURM_CONF=str(self._folder / "slurm.conf"),
            **variables,
        )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise subprocess.TimeoutExpired("Slurm's daemons", 60)
        time.sleep(0.1)
