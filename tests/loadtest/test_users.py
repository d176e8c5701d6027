from loadtest.users import UserMix


def test_a_seed_fixes_the_requests():
    first, again, other = (UserMix(seed=seed).request("shared", 5) for seed in (1, 1, 2))
    assert first == again
    assert first.prompt != other.prompt
    assert first.system != other.system


def test_sizes_cover_their_ranges_and_only_the_prefix_is_shared():
    workload = UserMix("3-5", "2-4", shared_tokens=50, chars_per_token=4)
    requests = [workload.request("shared", number) for number in range(500)]
    assert {len(request.prompt) for request in requests} == {12, 16, 20}
    assert {request.max_tokens for request in requests} == {2, 3, 4}
    assert len({request.prompt for request in requests}) == 500
    (system,) = {request.system for request in requests}
    assert len(system) == len(workload.request("plain", 0).system) + 1 + 200


def test_the_patient_users_alone_want_the_cells():
    assert UserMix("50-70", "40").users_wanting(9000) == 100
    assert UserMix("50-70", "20", choices=2).users_wanting(9000) == 100
