"""A real Ray cluster on this machine, cut off from the network.

Starting a head queries cloud metadata addresses, even with usage stats off, unless
~/ray_bootstrap_config.yaml exists. So it gets a scratch HOME with that file, and a network
namespace that has only the loopback. The cluster cannot see the working folder, which holds the
store, so recording cannot lean on a shared disk.
"""

import fcntl
import os
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


def _isolated():
    return _UNSHARE + ([] if os.geteuid() == 0 else ["--map-root-user"])


def can_isolate():
    try:
        return subprocess.run([*_isolated(), "true"], capture_output=True).returncode == 0
    except (OSError, AttributeError):
        return False


def beside_cluster(command, folder, timeout):
    """Run a command in `folder`. The cluster's processes end with their namespace."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # a socket's path must be short
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        done = subprocess.run(
            [*_isolated(), sys.executable, __file__, *command],
            cwd=folder,
            env=env,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        if done.returncode:  # why a worker died is only in logs that go with this folder
            for log in Path(home).glob("ray/session_latest/logs/worker-*.err"):
                if "***" in (text := log.read_text(errors="replace")) or "Fatal" in text:
                    done.stderr += f"\n{log.name}\n{text[:6000]}"
        return done


def _start():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    with socket.socket() as any_socket:  # SIOCSIFFLAGS with IFF_UP, as `ip link set lo up` does
        fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))
    start = [str(Path(sys.executable).with_name("ray")), "start", "--disable-usage-stats"]
    start += ["--head", "--port=6379", "--include-dashboard=false", "--num-cpus=4"]
    start += [f"--object-store-memory={2**29}"]
    blind = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', os.getcwd()]
    subprocess.run([*blind, *start], check=True, cwd="/", stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    _start()
    sys.exit(subprocess.run(sys.argv[1:]).returncode)
