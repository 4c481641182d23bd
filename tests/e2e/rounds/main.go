//go:build e2e && unix

// Command rounds keeps an invariant that only a copy of one instant has. It counts rounds, and writes each round's
// number into a row of cells from first to last. So the row always reads N … N, N-1 … N-1.
//
//	rounds write|check files DIR     each cell is a file, written with write(2)
//	rounds write|check mapped FILE   the cells are spread over a file or device, written through a shared mapping
//
// check prints the round, or fails if the row is torn.
package main

import (
	"encoding/binary"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

const (
	cells       = 64
	mappedBytes = 32 << 20
	stride      = mappedBytes / cells
)

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: rounds write|check files|mapped PATH")
	}
	verb, mapped, path := os.Args[1], os.Args[2] == "mapped", os.Args[3]
	switch {
	case verb == "check":
		check(mapped, path)
	case mapped:
		writeMapped(path)
	default:
		writeFiles(path)
	}
}

func writeFiles(dir string) {
	var files [cells]*os.File
	for i := range files {
		files[i] = must(os.Create(filepath.Join(dir, strconv.Itoa(i))))
	}
	count(func(cell int, round []byte) { must(files[cell].WriteAt(round, 0)) })
}

func writeMapped(path string) {
	file := must(os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644))
	must(file.Write(make([]byte, mappedBytes)))
	memory := must(unix.Mmap(int(file.Fd()), 0, mappedBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	count(func(cell int, round []byte) { copy(memory[cell*stride:], round) })
}

func count(write func(cell int, round []byte)) {
	for round := uint64(1); ; round++ {
		for cell := range cells {
			write(cell, binary.LittleEndian.AppendUint64(nil, round))
		}
		time.Sleep(time.Millisecond)
	}
}

func check(mapped bool, path string) {
	var row [cells]uint64
	for i := range row {
		name, offset := filepath.Join(path, strconv.Itoa(i)), 0
		if mapped {
			name, offset = path, i*stride
		}
		var cell [8]byte
		must(must(os.Open(name)).ReadAt(cell[:], int64(offset)))
		row[i] = binary.LittleEndian.Uint64(cell[:])
	}
	fmt.Println(row[0])
	for i := 1; i < cells; i++ {
		if row[i] > row[i-1] || row[i]+1 < row[0] {
			log.Fatal("torn: ", row)
		}
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
