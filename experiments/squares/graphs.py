"""Sparse problems: a bundle adjustment, a pose graph and a global fit, read or made up."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.spatial

from experiments import data


class Bundle(NamedTuple):
    """Cameras of 9 numbers, points of 3, and for each pixel its camera and its point."""

    cameras: np.ndarray
    points: np.ndarray
    pixels: np.ndarray
    camera_of: np.ndarray
    point_of: np.ndarray

    def problem(self) -> tuple[Callable, dict[str, Any]]:
        start = {"cameras": self.cameras, "points": self.points}
        index = {"cameras": self.camera_of, "points": self.point_of}
        return reprojection, {"params": start, "rows": self.pixels, "index": index}


class Graph(NamedTuple):
    """Poses in a plane, and for each pair the second one's measured pose as the first sees it.

    Attributes:
        whitening: The transposed Cholesky factor of each measurement's information, (n, 3, 3).
    """

    poses: np.ndarray
    pairs: np.ndarray
    measured: np.ndarray
    whitening: np.ndarray

    def problem(self) -> tuple[dict[str, Callable], dict[str, Any]]:
        return {"edges": between, "anchor": anchor}, {
            "params": {"poses": self.poses},
            "rows": {"edges": (self.measured, self.whitening), "anchor": None},
            "index": {"edges": {"poses": self.pairs}},
            "noise": 1.0,
        }


class Decays(NamedTuple):
    """Curves of two decays, whose rates are shared. Each has its own two sizes and baseline."""

    t: np.ndarray
    y: np.ndarray

    def start(self) -> dict[str, np.ndarray]:
        return {"curves": np.tile([1.0, 1.0, 0.0], (len(self.y), 1)), "rates": np.array([1.0, 0.1])}

    def problem(self) -> tuple[Callable, dict[str, Any]]:
        index = {"curves": np.arange(len(self.y))}
        return decays, {"params": self.start(), "args": (self.t,), "rows": self.y, "index": index}


def reprojection(p, pixel):
    camera = p["cameras"]
    point = p["points"]
    angle = jnp.sqrt(camera[:3] @ camera[:3])
    axis = camera[:3] / angle
    along = axis * (axis @ point)
    turned = along + jnp.cos(angle) * (point - along) + jnp.sin(angle) * jnp.cross(axis, point)
    moved = turned + camera[3:6]
    projected = -moved[:2] / moved[2]
    radius = projected @ projected
    return camera[6] * (1 + camera[7] * radius + camera[8] * radius**2) * projected - pixel


def relative(first, second, xp=jnp):
    """Returns the second pose as the first one sees it, with its angle within pi of 0."""
    x, y, angle = second - first
    cosine = xp.cos(first[2])
    sine = xp.sin(first[2])
    angle -= 2 * np.pi * xp.round(angle / (2 * np.pi))
    return xp.stack([cosine * x + sine * y, cosine * y - sine * x, angle])


def between(p, row):
    measured, whitening = row
    return whitening @ relative(measured, relative(*p["poses"]))


def anchor(p):
    return p["poses"][0]


def decays(p, y, t):
    return p["curves"][:2] @ jnp.exp(-p["rates"][:, None] * t[None]) + p["curves"][2] - y


def ladybug() -> Bundle:
    numbers = np.array(data.path("graphs/ladybug-49.txt").read_text().split(), float)
    cameras, _, observations = numbers[:3].astype(int)
    table, of_cameras, of_points = np.split(numbers[3:], np.cumsum([4 * observations, 9 * cameras]))
    table = table.reshape(-1, 4)
    camera_of, point_of = table[:, :2].T.astype(int)
    return Bundle(
        of_cameras.reshape(-1, 9), of_points.reshape(-1, 3), table[:, 2:], camera_of, point_of
    )


def m3500() -> Graph:
    lines = [line.split() for line in data.path("graphs/M3500.g2o").read_text().splitlines()]
    poses = np.array([line[2:] for line in lines if line[0] == "VERTEX_SE2"], float)
    edges = np.array([line[1:] for line in lines if line[0] == "EDGE_SE2"], float)
    information = np.zeros((len(edges), 3, 3))
    rows, columns = np.triu_indices(3)
    information[:, rows, columns] = information[:, columns, rows] = edges[:, 5:]
    whitening = np.linalg.cholesky(information).swapaxes(1, 2)
    return Graph(poses, edges[:, :2].astype(int), edges[:, 2:5], whitening)


def street(seed: int, cameras: int, points: int) -> Bundle:
    """Returns cameras along a street. A point is seen by 2 to 30 neighbours, 4 on average."""
    generator = np.random.default_rng(seed)
    true_cameras = np.zeros((cameras, 9))
    true_cameras[:, :3] = generator.normal(0, 0.05, (cameras, 3))
    places = np.c_[np.arange(cameras) / 4, generator.normal(0, 0.1, (cameras, 2))]
    rotations = scipy.spatial.transform.Rotation.from_rotvec(true_cameras[:, :3])
    true_cameras[:, 3:6] = -rotations.apply(places)
    true_cameras[:, 6] = 400
    views = np.minimum(1 + generator.geometric(1 / 3.1, points), min(cameras, 30))
    first = generator.integers(cameras - views + 1)
    point_of = np.repeat(np.arange(points), views)
    camera_of = np.arange(len(point_of)) + (first - np.cumsum(views) + views)[point_of]
    depths = 2 + views / 4 + generator.uniform(0, 4, points)
    offsets = depths[:, None] * generator.uniform(-0.5, 0.5, (points, 2))
    true_points = np.c_[(first + views / 2) / 4 + offsets[:, 0], offsets[:, 1], -depths]
    moved = rotations[camera_of].apply(true_points[point_of]) + true_cameras[camera_of, 3:6]
    pixels = -400 * moved[:, :2] / moved[:, 2:] + generator.normal(0, 0.7, (len(moved), 2))
    true_cameras[:, 3:7] += generator.normal(0, [0.02, 0.02, 0.02, 2], (cameras, 4))
    true_points += generator.normal(0, 0.05, (points, 3))
    return Bundle(true_cameras, true_points, pixels, camera_of, point_of)


def city(seed: int, count: int) -> Graph:
    """Returns a walk through a grid of streets, with a measurement wherever it meets itself.

    It starts near the true poses, since over so long a walk the odometry alone loses its heading.
    """
    generator = np.random.default_rng(seed)
    side = 4 * round(count**0.5 / 3)
    truth = np.zeros((count, 3))
    last_visit = {(0, 0): 0}
    pairs = [(i - 1, i) for i in range(1, count)]
    for i in range(1, count):
        x, y, angle = truth[i - 1]
        while i % 4 == 1:
            angle = truth[i - 1, 2] + generator.integers(-1, 3) * np.pi / 2
            if max(abs(x + 4 * np.cos(angle)), abs(y + 4 * np.sin(angle))) <= side + 0.5:
                break
        place = round(x + np.cos(angle)), round(y + np.sin(angle))
        truth[i] = *place, angle
        if place in last_visit:
            pairs.append((last_visit[place], i))
        last_visit[place] = i
    first, second = np.array(pairs).T
    measured = relative(truth[first].T, truth[second].T, np).T
    measured += generator.normal(0, 0.02, measured.shape)
    start = truth + generator.normal(0, 0.1, truth.shape) * (np.arange(count) > 0)[:, None]
    return Graph(start, np.array(pairs), measured, np.tile(50 * np.eye(3), (len(pairs), 1, 1)))


def curves(seed: int, count: int) -> Decays:
    generator = np.random.default_rng(seed)
    t = np.linspace(0, 10, 50)
    truth = generator.uniform([1, 1, -0.5], [3, 3, 0.5], (count, 3))
    y = truth @ np.stack([np.exp(-2 * t), np.exp(-0.3 * t), np.ones_like(t)])
    return Decays(t, y + generator.normal(0, 0.05, y.shape))
