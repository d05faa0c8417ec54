"""Made-up records, for sizes that would take too long to train."""

import numpy as np

from perfnb.records.record import Record


def long_record(steps):
    record = Record("long", planned_steps=2 * steps)
    record.steps.extend(np.tile([1, 8, 0.005, 0.001, 0.001, 0.001, 0.001, 0.001], (steps, 1)))
    record.samples, record.step_seconds = 8 * steps, 0.005 * steps
    record.metric_names = ["train/loss"]
    points = np.zeros((steps, 5))
    points[:, 1], points[:, 3] = np.arange(steps), np.sin(np.arange(steps))
    points[steps // 3, 3] = 50
    record.metrics.extend(points)
    return record
