// Package abi holds the numbers that Go shares with the responder: those on the wire,
// and the limits of both. They are generated from the enums of bpf/core, as untyped
// constants, so that any package can take them without importing the program.
package abi
