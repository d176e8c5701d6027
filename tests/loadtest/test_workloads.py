from loadtest.workloads import Workload


def test_a_seed_fixes_the_requests():
    first, again, other = (Workload(seed=seed).job("shared", 5) for seed in (1, 1, 2))
    assert first == again
    assert first.prompt != other.prompt
    assert first.system != other.system


def test_sizes_cover_their_ranges_and_only_the_prefix_is_shared():
    workload = Workload("3-5", "2-4", shared_tokens=50, chars_per_token=4)
    jobs = [workload.job("shared", number) for number in range(500)]
    assert {len(job.prompt) for job in jobs} == {12, 16, 20}
    assert {job.max_tokens for job in jobs} == {2, 3, 4}
    assert len({job.prompt for job in jobs}) == 500
    (system,) = {job.system for job in jobs}
    assert len(system) == len(workload.job("plain", 0).system) + 1 + 200


def test_the_patient_users_alone_want_the_cells():
    assert Workload("50-70", "40").users_wanting(9000) == 100
    assert Workload("50-70", "20", choices=2).users_wanting(9000) == 100
