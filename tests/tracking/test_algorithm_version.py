from fishray.tracking.settings import PRESETS, get_algorithm_version


def test_only_trackers_whose_output_changed_invalidate_cached_tracks():
    online_presets = [settings for settings in PRESETS.values() if settings.linker is None]
    with_buffer = PRESETS["botsort"].model_copy(update={"lost_lifetime_steps": 30})

    assert {get_algorithm_version(settings) for settings in online_presets} == {"0.2.0"}
    assert "0.2.0" not in map(get_algorithm_version, [with_buffer, PRESETS["linked"]])
