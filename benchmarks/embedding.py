"""Embedding random images with our backbone, or with a plain torch loop."""

import argparse

import numpy as np
import torch
from stopwatch import stopwatch
from torch import nn

from p2p_recon.data.backbones.backbone import FrozenBackbone
from p2p_recon.data.backbones.networks import weights_of
from p2p_recon.scenario.data import CONV4_WIDTH as WIDTH
from p2p_recon.scenario.data import Backbone

CHANNELS = {28: 1, 84: 3}
IMAGES = {"ours": {28: 10_240, 84: 1152}, "plain": {28: 2560, 84: 256}}
PLAIN_BATCH = 128


def textbook_conv4(channels):
    layers = []
    for inputs in (channels, WIDTH, WIDTH, WIDTH):
        layers += [nn.Conv2d(inputs, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten()).eval()


def plain_loop(network, device):
    network.to(device)

    def embed(images):
        with torch.no_grad():
            batches = torch.from_numpy(images).split(PLAIN_BATCH)
            return torch.cat([network(each.to(device) / 255) for each in batches]).cpu().numpy()

    return embed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=("ours", "plain"), default="ours")
    parser.add_argument("--size", type=int, choices=CHANNELS, default=28)
    parser.add_argument("--images", type=int, help="by default, a few seconds' worth on one core")
    parser.add_argument("--threads", type=int, default=1, help="a Ray actor has one")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    size, device = options.size, options.device
    shape = (options.images or IMAGES[options.way][size], CHANNELS[size], size, size)
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    network = textbook_conv4(CHANNELS[size])
    is_ours = options.way == "ours"
    embed = (
        FrozenBackbone(Backbone(), weights_of(network), device)
        if is_ours
        else plain_loop(network, device)
    )
    embed(images[:PLAIN_BATCH])  # The first call chooses kernels and allocates.
    with stopwatch() as facts:
        facts["images"] = len(embed(images))


if __name__ == "__main__":
    main()
