// A static HTTP server that also runs a child, keeps busy threads pre-empted and takes a fault.
package main

import (
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"sync"
	"syscall"
)

func fault() (recovered any) {
	defer func() { recovered = recover() }()
	var nowhere *int
	return *nowhere
}

func work(out http.ResponseWriter, _ *http.Request) {
	// Only a signal can stop this loop for the collector.
	go func() {
		for {
		}
	}()
	sums := make([][32]byte, 16)
	var done sync.WaitGroup
	for i := range sums {
		done.Add(1)
		go func(i int) {
			defer done.Done()
			sums[i] = sha256.Sum256(make([]byte, i<<14))
			runtime.GC()
		}(i)
	}
	done.Wait()
	child, err := exec.Command("/bin/busybox", "echo", "child").Output()
	fmt.Fprintf(out, "%x\n%v\n%q %v\n", sums, fault(), child, err)
}

func main() {
	if os.Args[1] == "getpid" {
		count, _ := strconv.Atoi(os.Args[2])
		for i := 0; i < count; i++ {
			syscall.Getpid()
		}
		return
	}
	http.HandleFunc("/work", work)
	http.HandleFunc("/hash", func(out http.ResponseWriter, in *http.Request) {
		hash := sha256.New()
		size, _ := io.Copy(hash, in.Body)
		fmt.Fprintf(out, "%d %x\n", size, hash.Sum(nil))
	})
	http.Handle("/", http.FileServer(http.Dir(os.Args[2])))
	log.Fatal(http.ListenAndServe(os.Args[1], nil))
}
