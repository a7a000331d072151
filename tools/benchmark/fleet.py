"""One conductor and thousands of hosts."""

import logging
import multiprocessing
import time

from accelsvc.common import config
from accelsvc.rpc.transport import Bus
from tools.benchmark import lives, seeding
from tools.benchmark.agents import INTERVAL, simulate
from tools.benchmark.bench import show

SIMULATED = "name LIKE 'sim-%%'"
WATCH_SECONDS = 120


def grow(bench, hosts):
    if hosts > bench.seeded:
        seeding.seed(bench, range(bench.seeded, hosts))
        bench.seeded = hosts


def at_full_size(bench, hosts):
    bench.cloud.processes.forget("cyborg")
    lone = lives.Lives(bench, bench.ours)
    before = lone.run(1, bench.seconds, lives.Result())
    grow(bench, hosts)
    # Seeding took a while, and the agents were not there yet.
    with bench.db.connect() as conn:
        spread = f"UTC_TIMESTAMP() + INTERVAL RAND() * {seeding.VERIFY_INTERVAL} SECOND"
        conn.exec_driver_sql(f"UPDATE hosts SET last_seen_at = UTC_TIMESTAMP(), verify_at = {spread} WHERE {SIMULATED}")

    agents = _start_agents(bench, INTERVAL)
    _watch_conductor(bench)
    among = lone.run(1, bench.seconds, lives.Result())
    case = f"One life among {hosts * seeding.SERVERS:,} ARQs and {hosts * 8:,} devices (ms)"
    show(case, before=before.median, after=among.median, ratio=f"{among.median / before.median:.2f}")
    agents.kill()
    # On two cores, the fleet's own work competes with the client. This shows the size of the data alone.
    conductor = bench.process("accelsvc-conductor-0")
    conductor.suspend()
    alone = lone.run(1, bench.seconds, lives.Result())
    conductor.resume()
    show("The same, agents and conductor paused (ms)", after=alone.median, ratio=f"{alone.median / before.median:.2f}")

    agents = _start_agents(bench, 0)
    restarted, began, during, down = bench.scalar("SELECT UTC_TIMESTAMP(6)"), time.monotonic(), lives.Result(), 0
    while bench.scalar(f"SELECT COUNT(*) FROM hosts WHERE {SIMULATED} AND last_seen_at < '{restarted}'"):
        lone.run(1, 0, during)
        time.sleep(0.2)
        down = max(down, _down(bench))
        if time.monotonic() > began + 600:
            break
    show(
        f"All {hosts:,} agents restart at once",
        all_fresh_after_s=time.monotonic() - began,
        most_hosts_down=down,
        life_median_ms=during.median,
        life_worst_ms=max(during.times),
        lives_failed=during.failed,
    )
    agents.kill()


def _watch_conductor(bench):
    conductor = bench.process("accelsvc-conductor-0")
    cpu, calls, turns = sum(conductor.cpu_times()[:2]), len(bench.placement_calls()), _turns(bench)
    time.sleep(WATCH_SECONDS)
    made = bench.placement_calls()[calls:]
    overdue = "SELECT COUNT(*) FROM hosts WHERE verify_at < UTC_TIMESTAMP() - INTERVAL 5 SECOND"
    show(
        f"One conductor, {bench.seeded:,} hosts, for {WATCH_SECONDS} s",
        cores=(sum(conductor.cpu_times()[:2]) - cpu) / WATCH_SECONDS,
        rss_mb=conductor.memory_info().rss // 2**20,
        reports_a_second=(_turns(bench) - turns) / WATCH_SECONDS,
        verified_a_second=sum("in_tree" in call for call in made) / WATCH_SECONDS,
        placement_writes=sum('"GET ' not in call for call in made),
        overdue=bench.scalar(overdue),
        down=_down(bench),
    )


def _turns(bench):
    return int(bench.scalar("SELECT SUM(turn) FROM hosts"))


def _down(bench):
    return bench.scalar(
        f"SELECT COUNT(*) FROM hosts WHERE {SIMULATED} AND last_seen_at < UTC_TIMESTAMP() - INTERVAL 180 SECOND"
    )


def _start_agents(bench, spread):
    """In a process of their own, so that their threads do not hold up the client that is being timed."""
    spawn = multiprocessing.get_context("spawn")
    started = spawn.Event()
    process = spawn.Process(
        target=_agents, args=(bench.cloud.accelsvc.config, bench.seeded, spread, started), daemon=True
    )
    process.start()
    started.wait()
    return process


def _agents(conf_file, hosts, spread, started):
    logging.disable(logging.WARNING)
    bus = Bus(config.load(config.new(), [], [str(conf_file)]))
    simulate(bus, [seeding.inventory(number) for number in range(hosts)], spread, started)
    multiprocessing.parent_process().join()
