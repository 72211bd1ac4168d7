"""The model's network: a namespace for each worker, joined to a bridge by a throttled link."""

import os
import subprocess
from pathlib import Path

import psutil
from options import ScaleModel

SCHEDULER_HOST, SCHEDULER_PORT = "10.77.0.1", 8786
# Other algorithms pace their packets by estimates of the bandwidth, which the model distorts.
TCP_SETTINGS = {"tcp_congestion_control": "reno", "tcp_slow_start_after_idle": "0"}


def get_host_address(host: int) -> str:
    return f"10.77.{1 + host // 250}.{1 + host % 250}"


def get_namespace(host: int) -> str:
    return f"host{host}"


def enter_host(host: int) -> None:
    with open(f"/run/netns/{get_namespace(host)}") as namespace:
        os.setns(namespace, os.CLONE_NEWNET)


def create_network(model: ScaleModel) -> None:
    """Create the hosts. This process must be in network and mount namespaces of its own."""
    if os.getpid() != 1:
        raise RuntimeError("start the model with `python benchmarks/scale_model`")
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
    hosts = range(model.workers)
    commands = ["link add name switch type bridge"]
    for host in hosts:
        commands += [
            f"netns add {get_namespace(host)}",
            f"link add name link{host} type veth peer name eth0 netns {get_namespace(host)}",
            f"link set link{host} master switch up",
        ]
    _run_batch("ip", commands)
    _configure_interface("switch", SCHEDULER_HOST)
    for host in hosts:
        _limit_bandwidth(f"link{host}", model.link_bandwidth)
    with open("/proc/self/ns/net") as own_namespace:
        for host in hosts:
            enter_host(host)
            _configure_interface("eth0", get_host_address(host))
            _limit_bandwidth("eth0", model.link_bandwidth)
        os.setns(own_namespace, os.CLONE_NEWNET)


def get_sent_bytes() -> int:
    """Return the total that workers have sent, which the bridge's ends of the links received."""
    counters = psutil.net_io_counters(pernic=True)
    return sum(counters[name].bytes_recv for name in counters if name.startswith("link"))


def _configure_interface(device: str, address: str) -> None:
    # A segment of the default 64 kB would exceed the token bucket.
    commands = [f"address add {address}/16 dev {device}", f"link set {device} gso_max_size 16384"]
    _run_batch("ip", [*commands, f"link set {device} up", "link set lo up"])
    for name, value in TCP_SETTINGS.items():
        Path("/proc/sys/net/ipv4", name).write_text(value)


def _limit_bandwidth(device: str, bytes_per_second: float) -> None:
    """Throttle what `device` sends, except control messages, whose sizes do not shrink."""
    bulk_class, control_class = "1:10", "1:20"
    control_matches = [
        "u16 0 0xfe00 at 2",  # The IP header's total length is under 512 bytes.
        f"ip sport {SCHEDULER_PORT} 0xffff",
        f"ip dport {SCHEDULER_PORT} 0xffff",
    ]
    limits = {bulk_class: (f"{bytes_per_second:.0f}bps", "32k"), control_class: ("10gbit", "1m")}
    commands = [f"qdisc add dev {device} root handle 1: htb default 10"]
    commands += [
        f"class add dev {device} parent 1: classid {name} "
        f"htb rate {rate} burst {burst} cburst {burst} quantum 60000"
        for name, (rate, burst) in limits.items()
    ]
    commands.append(f"qdisc add dev {device} parent {bulk_class} pfifo limit 100000")
    commands += [
        f"filter add dev {device} parent 1: protocol ip u32 match {match} flowid {control_class}"
        for match in control_matches
    ]
    _run_batch("tc", commands)


def _run_batch(program: str, commands: list[str]) -> None:
    subprocess.run([program, "-batch", "-"], input="\n".join(commands), text=True, check=True)
