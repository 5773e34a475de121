cmake_minimum_required(VERSION 3.18)
project(agentsched_kernels LANGUAGES CXX)
