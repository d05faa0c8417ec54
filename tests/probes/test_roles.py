import threading

import pytest

import perfnb
from perfnb.data.images.loader import Images
from perfnb.distributed import wait_timing
from perfnb.probes import frames
from perfnb.records.diagnosis import Role


def described(function):
    return frames.describe([(function.__code__, 1)])


@pytest.mark.parametrize(
    ("function", "role"),
    [
        (Images.__iter__, Role.IMAGES),
        (Images._stock, Role.STOCK_IMAGES),
        (Images._in_processes, Role.IMAGE_WORKERS),
        (described, ""),
    ],
)
def test_a_frame_has_the_role_of_its_function_or_else_of_its_package(function, role):
    assert described(function)[0].role == role


def test_the_profilers_own_frames_are_left_out():
    in_wait_timing = described.__code__.replace(co_filename=wait_timing.__file__)
    assert described(frames.describe) == frames.describe([(in_wait_timing, 1)]) == ()


def test_a_wait_for_the_prefetch_thread_has_its_role():
    def slowly():
        for item in range(10):
            threading.Event().wait(0.02)
            yield item

    with perfnb.profile(display=False) as run:
        list(perfnb.prefetch(slowly()))
    assert any(stack.has(Role.THREAD_WAIT) for stack in run._record.stacks)
