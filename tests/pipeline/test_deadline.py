from datetime import datetime

import pytest

from fishray.pipeline.stop import parse_deadline

NOW = datetime(2026, 7, 1, 22, 30)


@pytest.mark.parametrize(("deadline", "hours"), [("8h", 8), ("1.5h", 1.5), ("90m", 1.5), ("23:00", 0.5), ("6:00", 7.5)])
def test_a_deadline_is_a_duration_or_the_next_local_time(deadline, hours):
    assert parse_deadline(deadline, NOW) - NOW.timestamp() == hours * 3600
