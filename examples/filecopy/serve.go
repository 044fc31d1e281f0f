package main

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"os"
	"syscall"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

func serve(ctx context.Context, host *cm.Host, address, path string) error {
	contents, err := mapFile(path)
	if err != nil {
		return err
	}
	sum := sha256.Sum256(contents)
	listener, err := host.Listen(address)
	if err != nil {
		return err
	}
	log.Printf("serving %d bytes on %s", len(contents), listener.Addr())
	for {
		request, err := listener.Accept(ctx)
		if errors.Is(err, context.Canceled) {
			return nil
		} else if err != nil {
			return err
		}
		go func() {
			if err := lend(ctx, request, contents, sum); err != nil {
				_ = request.Reject(nil) // if it is still unanswered
				log.Printf("%s: %v", request.RemoteAddr(), err)
			}
		}()
	}
}

func mapFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	switch info, err := file.Stat(); {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a regular file", path)
	case info.Size() == 0: // which cannot be mapped
		return nil, nil
	default:
		return syscall.Mmap(int(file.Fd()), 0, int(info.Size()), syscall.PROT_READ, syscall.MAP_SHARED)
	}
}

// lend lets one client READ the file, under a key that ends with its connection.
func lend(ctx context.Context, request *cm.Request, contents []byte, sum [sha256.Size]byte) error {
	device, err := request.Device()
	if err != nil {
		return err
	}
	e, err := newEnd(device)
	if err != nil {
		return err
	}
	defer e.Close()
	// With OnDemand, a file that shrinks fails the READ and does not crash the server.
	mr, err := e.pd.Register(contents, verbs.RemoteRead|verbs.ZeroBased|verbs.OnDemand)
	if err != nil {
		return err
	}
	defer mr.Close()
	private, err := binary.Append(nil, binary.BigEndian, offer{mr.Region(), sum})
	if err != nil {
		return err
	}
	conn, err := request.Accept(ctx, e.qp, cm.Options{PrivateData: private})
	if err != nil {
		return err
	}
	<-conn.Done() // meanwhile the library answers the READs
	return nil
}
