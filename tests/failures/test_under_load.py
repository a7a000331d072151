"""Many callers at once, and processes killed in the middle of their work."""

import random
import time

from tests.failures.load import Load, race_for_sixteen_places


def kill_at_random(host, apis, victims, seed, rounds=3):
    rng = random.Random(seed)
    with Load(host, apis, seed).running() as load:
        for _ in range(rounds):
            load.wait_for_boots(rng.randint(1, 6))
            time.sleep(rng.uniform(0, 0.05))  # not a wait: it picks the moment
            with rng.choice(victims).down():
                load.wait_for_boots(2)
    assert load.boots >= 3 * rounds
    host.heals()


def test_64_binds_for_16_places_through_two_apis(cloud, host):
    race_for_sixteen_places(host, [cloud.api, cloud.new_api().start()])


def test_an_api_is_killed(cloud, host):
    apis = [cloud.api, cloud.new_api().start()]
    kill_at_random(host, apis, apis, seed=1)


def test_one_of_two_conductors_is_killed(cloud, host):
    kill_at_random(host, [cloud.api], [cloud.conductor, cloud.new_conductor().start()], seed=2)


def test_the_database_is_killed(cloud, host):
    with Load(host, [cloud.api], seed=3).running() as load:
        for _ in range(3):
            load.wait_for_boots(5)
            with cloud.database.down():
                pass
        load.wait_for_boots(5)
    host.heals()
    assert not any("Traceback" in service.log for service in (cloud.api, cloud.conductor, host.agent))
