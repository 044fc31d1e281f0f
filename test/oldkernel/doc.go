// Package oldkernel runs other tests on the oldest kernel on which xroce attaches.
package oldkernel
